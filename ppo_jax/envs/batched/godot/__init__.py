"""This package speaks the protocol of Godot RL Agents."""
