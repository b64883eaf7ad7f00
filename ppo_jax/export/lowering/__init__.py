"""Converts a jax function to an ONNX graph.

`convert.lower` traces the function to a jaxpr. interpreter.py walks the jaxpr, and applies a rule from rules/
to each primitive, which adds nodes to a `Graph`. The result is a `Template`, which is written with any
weights.
"""
