total_steps: 5e5
env: {id: "chase.py:Chase", num_envs: 64}
ppo: {gamma: 0.95}
behaviors:
  hunter:
    ppo: {entropy_coef: 0.0}
  runner:
    network: {hidden: [32, 32]}
