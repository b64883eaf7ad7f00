"""Converts the PPO entries of RL Baselines3 Zoo to configs."""
