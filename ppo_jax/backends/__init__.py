"""This package holds the backends that compute MLP policies faster than XLA, and the choice among them."""
