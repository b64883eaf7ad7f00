total_steps: 4e6
env: {id: Acrobot-v1, num_envs: 128}
ppo: {entropy_schedule: linear}
