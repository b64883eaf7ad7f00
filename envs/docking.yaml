total_steps: 1e6
env: {id: "docking.py:Docking", num_envs: 64}  # evaluations use its own distance, 25
curriculum:
  - name: close
    params: {distance: {uniform: [0.5, 1.5]}}
    until: {at_least: 0.7}
  - name: near
    params: {distance: {uniform: [1, 4]}}
    until: {at_least: 0.7}
  - name: midway
    params: {distance: {uniform: [3, 12]}}
    until: {at_least: 0.7}
  - name: far
    params: {distance: {uniform: [10, 26]}, thrust: {normal: [2.0, 0.1]}}
