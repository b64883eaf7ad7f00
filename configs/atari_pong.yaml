# Needs the atari extra.
total_steps: 1e7
env: {id: ALE/Pong-v5, num_envs: 8}
network: {hidden: [512], activation: relu, shared: true}
ppo:
  rollout_steps: 128
  minibatches: 4
  learning_rate: 2.5e-4
  clip: 0.1
  entropy_coef: 0.01
