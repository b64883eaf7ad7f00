# Needs the atari extra. Two frames of 44 x 44, and not the usual four of 84 x 84, so that a CPU trains it in minutes.
total_steps: 2.7e6
env:
  id: ale-vector:Pong
  num_envs: 16
  kwargs: {img_height: 44, img_width: 44, stack_num: 2}
network: {hidden: [], activation: relu, shared: true, obs_normalization: {obs: true}}
ppo: {rollout_steps: 128, minibatches: 8, learning_rate: 1e-3, gae_lambda: 0.9, entropy_coef: 0.005}
