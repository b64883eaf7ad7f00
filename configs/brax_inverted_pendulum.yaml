# Needs: pip install 'ppo-jax[brax]'
total_steps: 1e6
env:
  id: brax:inverted_pendulum
