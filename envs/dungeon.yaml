total_steps: 1e6
env: {id: "dungeon.py:Dungeon"}
