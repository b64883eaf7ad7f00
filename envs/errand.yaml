total_steps: 5e5
env:
  id: errand.py:Errand
network:
  goal: [target]
