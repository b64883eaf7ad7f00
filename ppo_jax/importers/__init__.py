"""Converts what other trainers have made: the settings of ML-Agents, RL Zoo and MuJoCo Playground."""
