"""Speaks the protocol of Unity ML-Agents. Only `link` needs the `unity` extra."""
