total_steps: 1e6
env: {id: MountainCarContinuous-v0}
