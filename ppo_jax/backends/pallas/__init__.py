"""This package holds the fused GPU kernels for MLP policies. `setup.checked_backend` is the way in."""
