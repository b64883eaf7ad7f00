total_steps: 2e6
env:
  id: berries.py:Berries
network:
  entities: [berries]
