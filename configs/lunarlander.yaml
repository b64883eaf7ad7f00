# Needs the box2d extra.
total_steps: 999424  # the last whole iteration before a million
env: {id: LunarLander-v3}
