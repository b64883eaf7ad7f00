"""Finds out why a model acts differently in deployment than in training."""
