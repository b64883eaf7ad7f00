# Needs the brax extra.
total_steps: 1e6
env:
  id: brax:inverted_pendulum
