"""Converts the trainer configs of Unity ML-Agents. docs/unity.md has the mapping."""
