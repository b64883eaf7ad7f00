# Needs Godot 4 on the PATH, or its path in the environment variable GODOT.
total_steps: 4e4
env: {id: "godot:godot_catch"}
ppo: {gamma: 0.9, rollout_steps: 1024}
