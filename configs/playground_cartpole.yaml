# Needs the playground extra.
total_steps: 1e6
env:
  id: playground:CartpoleBalance
