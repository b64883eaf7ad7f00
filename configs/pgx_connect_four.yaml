total_steps: 2e7
env: {id: "pgx:connect_four", num_envs: 512}
network: {hidden: [128], activation: relu, shared: true}
ppo:
  rollout_steps: 32
  epochs: 1  # new games cost less than a second pass over old ones
  minibatches: 8
  optimizer: muon
  learning_rate: 4e-3
  gamma: 0.92
  gae_lambda: 0.6
  entropy_coef: 0.4
self_play: {latest_share: 0.8}
