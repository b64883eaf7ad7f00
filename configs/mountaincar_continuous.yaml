total_steps: 1e6
env: {id: MountainCarContinuous-v0, num_envs: 64}
# Independent noise only shakes the car. Noise that persists rocks it, and finds the flag.
ppo: {gamma: 0.999, entropy_coef: 0.0, noise_correlation: 0.95}
