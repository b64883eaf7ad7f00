"""Holds the environments: the API of a JAX env, batching, adapters and the built-in envs."""
