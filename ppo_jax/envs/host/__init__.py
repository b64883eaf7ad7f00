"""This package holds host envs: those that step outside JAX, such as Gymnasium's and PettingZoo's.

Training sees them only through `base.HostVectorEnv`. `pool.EnvPool` implements that with copies of one
Gymnasium env. Worker processes import this package, so only `transitions` may import jax.
"""
