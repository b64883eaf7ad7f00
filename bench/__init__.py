"""Benchmarks and long checks. Run each from the repository root, as `python -m bench.NAME`."""
