"""Builds the optimizer, the losses and the reward signals that a config names."""
