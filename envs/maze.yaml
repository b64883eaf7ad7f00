env: {id: maze.py:Maze}
total_steps: 1e6
rewards: {rnd: {}}
