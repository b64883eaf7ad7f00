# Needs the box2d extra.
total_steps: 999424  # the last whole iteration before a million
env: {id: LunarLander-v3, num_envs: 16}
ppo: {rollout_steps: 256, minibatches: 16, epochs: 8, gamma: 0.999, gae_lambda: 0.98, entropy_coef: 0.01}
