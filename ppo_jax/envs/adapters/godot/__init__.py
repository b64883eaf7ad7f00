"""Speaks the protocol of Godot RL Agents."""
