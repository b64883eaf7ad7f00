"""Turns another trainer's saved policy into a run at step 0. Start at `run.py`."""
