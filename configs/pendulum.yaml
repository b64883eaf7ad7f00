total_steps: 2e6
env: {id: Pendulum-v1, num_envs: 128}
ppo: {gamma: 0.95, entropy_coef: 0.0, learning_rate: 2e-3}
