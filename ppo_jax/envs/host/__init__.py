"""`HostEnv`, the one interface to envs that step outside JAX, and whatever holds for all of them.

Start at `base.py`. The implementations are in `envs/adapters/`. Worker processes import this package, so
nothing in it imports jax.
"""
