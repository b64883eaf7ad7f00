total_steps: 2e6
env: {id: Pendulum-v1}
