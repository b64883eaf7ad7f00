"""Trains on a `HostEnv`: Python collects each rollout, and one compiled call learns from it.

Start at `program.py`. A rollout has one of two layouts: `dense.py` for envs in lockstep, and `decisions.py`
for games, whose agents take turns.
"""
