# Needs the mujoco extra.
total_steps: 999424  # the last whole iteration before a million
env: {id: HalfCheetah-v4, num_envs: 16}
# With wide noise the cheetah soon flips over, and learns to slide on its back.
network: {hidden: [128, 128], activation: relu, log_std_init: -1.0}
ppo: {rollout_steps: 128, minibatches: 16, epochs: 10, learning_rate: 3e-4, gamma: 0.98, gae_lambda: 0.92, entropy_coef: 0.0}
