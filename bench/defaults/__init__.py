"""Measures how well the default settings learn, over a suite of envs."""
