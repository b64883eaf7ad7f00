"""This package converts a jax function to an ONNX graph."""
