"""Environments: the protocol, batching, and the built-in ones."""
