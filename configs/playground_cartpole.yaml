# Needs: pip install 'ppo-jax[playground]'
total_steps: 1e6
env:
  id: playground:CartpoleBalance
