"""Writes a run's metrics to files, services and the terminal, and plots them."""
