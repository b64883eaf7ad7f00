"""This package adapts simulators that run many agents by themselves: game engines and vector envs.

Each becomes a `BatchedEnv`. Nothing here imports jax.
"""
