"""Steps copies of one Gymnasium or PettingZoo env, in this process or in workers. Start at `env.py`."""
