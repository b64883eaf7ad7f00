"""Manages a run on disk: its directory, checkpoints and logs, and how it continues."""
