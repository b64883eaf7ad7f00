"""Fused GPU kernels for plain MLP policies. `choose.choose_backend` is the way in."""
