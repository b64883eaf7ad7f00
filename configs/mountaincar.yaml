total_steps: 4e6
env: {id: MountainCar-v0, num_envs: 128}
ppo: {rollout_steps: 32, gae_lambda: 0.98, entropy_coef: 0.0}
