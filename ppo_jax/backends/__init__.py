"""The backends that compute MLP policies faster than XLA, and the choice among them."""
