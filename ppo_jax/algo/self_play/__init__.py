"""Self-play: `sides.py` says who meets whom, `pool.py` keeps the snapshots, and `hook.py` lets them play."""
