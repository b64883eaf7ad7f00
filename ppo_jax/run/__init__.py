"""A run on disk and on screen: its directory, checkpoints, logs and progress."""
