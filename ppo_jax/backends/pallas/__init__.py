"""The fused GPU kernels for MLP policies. `setup.py` offers them to `select.py`."""
