"""The native CPU kernels for MLP policies. `setup.py` offers them to `select.py`."""
