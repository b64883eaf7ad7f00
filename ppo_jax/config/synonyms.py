"""What other trainers call our settings, for suggestions. None of these names is accepted."""

_THEIR_NAMES = {
    "total_steps": "total_timesteps max_steps num_timesteps n_timesteps timesteps steps",
    "env.id": "env_id env_name environment",
    "env.num_envs": "n_envs num_areas",
    "env.kwargs": "env_kwargs",
    "env.params": "env_params environment_parameters",
    "env.max_episode_steps": "episode_length max_step",
    "network": "network_settings policy_kwargs",
    "network.hidden": "net_arch hidden_units num_layers hidden_sizes hidden_layer_sizes layers",
    "network.activation": "activation_fn",
    "network.shared": "shared_critic",
    "ppo": "hyperparameters",
    "ppo.rollout_steps": "n_steps num_steps time_horizon buffer_size unroll_length",
    "ppo.epochs": "n_epochs num_epoch num_epochs update_epochs",
    "ppo.minibatches": "batch_size minibatch_size num_minibatches",
    "ppo.learning_rate": "lr",
    "ppo.learning_rate_schedule": "anneal_lr lr_schedule",
    "ppo.gamma": "discount discounting reward_signals",
    "ppo.gae_lambda": "lambd lambda lam",
    "ppo.clip": "clip_range clip_coef clip_eps epsilon",
    "ppo.clip_schedule": "epsilon_schedule",
    "ppo.entropy_coef": "ent_coef beta entropy_cost",
    "ppo.entropy_schedule": "beta_schedule",
    "ppo.value_coef": "vf_coef",
    "ppo.normalize_advantage": "norm_adv",
    "ppo.normalize_obs": "normalize norm_obs normalize_observations",
    "ppo.normalize_reward": "norm_reward normalize_rewards",
    "checkpoint.every_steps": "checkpoint_interval save_freq",
    "checkpoint.keep_last": "keep_checkpoints",
    "eval.every_steps": "eval_freq",
    "eval.episodes": "n_eval_episodes",
    "logging.every_iterations": "summary_freq log_interval",
    "logging.tensorboard": "tensorboard_log",
}

OUR_NAME = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}

# Where copying the value across would be wrong.
OTHER_MEANING = {
    "batch_size": "It counts the minibatches in a rollout, not their size.",
    "minibatch_size": "It counts the minibatches in a rollout, not their size.",
    "buffer_size": "It counts steps per env.",
    "hidden_units": "It lists each layer's width, as in [128, 128].",
    "num_layers": "It lists each layer's width, as in [128, 128].",
    "summary_freq": "It counts iterations, not steps.",
}
