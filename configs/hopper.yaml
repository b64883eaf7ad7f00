# Needs the mujoco extra.
total_steps: 999424  # the last whole iteration before a million
env: {id: Hopper-v4, num_envs: 16}
network: {log_std_init: 0.0}
ppo: {rollout_steps: 256, minibatches: 16, epochs: 10, learning_rate: 5e-4, entropy_coef: 0.0}
