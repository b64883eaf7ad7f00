"""This package holds the native CPU kernels for MLP policies. `setup.checked_backend` is the way in."""
