"""Gymnasium envs, which step in Python on the host.

Worker processes import this package, so only `make` may import jax.
"""
