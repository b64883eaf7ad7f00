# Needs the gymnax extra.
total_steps: 9994240  # the last whole iteration before ten million
env: {id: "gymnax:Breakout-MinAtar", num_envs: 128}
network: {hidden: [128, 64], activation: relu, shared: true, cnn: none}
ppo:
  rollout_steps: 64
  minibatches: 8
  epochs: 3
  learning_rate: 4e-3
  gamma: 0.995
  entropy_coef: 0.03
  entropy_schedule: linear
  normalize_obs: false
