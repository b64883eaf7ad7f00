total_steps: 1e6
env: {id: "connect_four.py:ConnectFour", num_envs: 256}
network: {hidden: [64, 64], activation: relu, shared: true}
ppo: {rollout_steps: 32, epochs: 2, learning_rate: 3e-3, entropy_coef: 0.03}
self_play: {pool_size: 8, latest_share: 0.5}
eval: {episodes: 512}
