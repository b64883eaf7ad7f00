total_steps: 2e5
env:
  id: recall.py:Recall
  num_envs: 64
network:
  hidden: [32]
  memory: {cell: gru, size: 32, sequence_length: 16}
ppo:
  rollout_steps: 32
  minibatches: 4
  learning_rate: 3e-3
