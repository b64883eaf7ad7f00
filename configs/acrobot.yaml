total_steps: 4e6
env: {id: Acrobot-v1}
