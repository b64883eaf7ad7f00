total_steps: 4e6
env: {id: MountainCar-v0}
