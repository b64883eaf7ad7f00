# Needs the mujoco extra.
total_steps: 999424  # the last whole iteration before a million
env: {id: Hopper-v4}
