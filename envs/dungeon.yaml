total_steps: 5e5
env: {id: "dungeon.py:Dungeon"}
