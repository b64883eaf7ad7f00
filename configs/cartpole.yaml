total_steps: 1e6
env: {id: CartPole-v1, num_envs: 128}
