"""Helpers that know nothing of RL."""
