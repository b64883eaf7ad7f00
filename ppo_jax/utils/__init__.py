"""This package holds helpers that know nothing of RL."""
