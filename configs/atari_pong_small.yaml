# Needs the atari extra. Two frames of 44 x 44, and not the usual four of 84 x 84, so that a CPU can train it.
total_steps: 8e5
env:
  id: ale-vector:Pong
  num_envs: 16
  kwargs: {img_height: 44, img_width: 44, stack_num: 2}
network: {hidden: [], activation: relu, shared: true, obs_normalization: {obs: true}}
ppo: {rollout_steps: 128, minibatches: 8, epochs: 3, learning_rate: 7e-4, entropy_coef: 0.01}
