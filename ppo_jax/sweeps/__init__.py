"""Trains many seeds or settings at once, and ranks them."""
