"""Gymnasium envs, which step in Python on the host.

Worker processes import this package, so it must not import jax.
"""
