"""This package holds PPO as pure functions, which touch no file, clock or thread. Start at `ppo.py`."""
