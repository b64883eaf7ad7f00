"""Gymnasium envs, which step in Python on the host.

Worker processes import this package, so only `make` and `checker` may import jax.
"""
