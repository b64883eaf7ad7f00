"""Converts MuJoCo Playground's settings of Brax's PPO to ppo_jax's.

What Playground leaves out is set explicitly to Brax's default, since ours differ. docs/robots.md has the
mapping.
"""

import math
from collections.abc import Mapping
from typing import Any

from ppo_jax.importers.imported import Imported

# For these settings only the name differs. Each maps to Brax's name and default.
_RENAMED = {
    "epochs": ("num_updates_per_batch", 2),
    "learning_rate": ("learning_rate", 1e-4),
    "gamma": ("discounting", 0.9),
    "gae_lambda": ("gae_lambda", 0.95),
    "clip": ("clipping_epsilon", 0.3),
    "entropy_coef": ("entropy_cost", 1e-4),
    "max_grad_norm": ("max_grad_norm", None),
    "normalize_obs": ("normalize_observations", False),
}
_LOG_STD_INIT = round(math.log(math.log(2)), 3)  # Brax's standard deviation starts near softplus(0)


def convert(task: str, brax_settings: Mapping[str, Any], task_config: Mapping[str, Any]) -> Imported:
    """Converts the arguments of Brax's PPO for a task, whose default config is `task_config`."""
    unread, notes = dict(brax_settings), list[str]()
    unread.pop("num_resets_per_eval", None)  # every episode here starts from a fresh reset
    repeat, num_envs = unread.pop("action_repeat", 1), unread.pop("num_envs", 1)
    lengths = {"episode_length": unread.pop("episode_length"), "action_repeat": repeat}
    kwargs = {key: value for key, value in lengths.items() if value != task_config.get(key, 1)}
    total_steps = unread.pop("num_timesteps") // repeat  # Brax counts each repeat of an action

    ppo = _convert_batch(unread, num_envs, notes)
    ppo |= {setting: unread.pop(key, default) for setting, (key, default) in _RENAMED.items()}
    reward_scaling = unread.pop("reward_scaling", 1.0)
    ppo |= {
        "learning_rate_schedule": "constant",
        "value_coef": unread.pop("vf_loss_coefficient", 0.5) / 2,  # Brax halves the squared error
        "normalize_reward": reward_scaling != 1,
    }
    if reward_scaling != 1:
        notes.append(
            f"reward_scaling={reward_scaling}: replaced by ppo.normalize_reward, which finds a scale."
        )

    settings = {
        "total_steps": total_steps,
        "env": {"id": f"playground:{task}", "num_envs": num_envs} | ({"kwargs": kwargs} if kwargs else {}),
        "network": _convert_network(dict(unread.pop("network_factory", {})), notes),
        "ppo": ppo,
        "eval": {
            "every_steps": total_steps // max(unread.pop("num_evals", 1) - 1, 1),  # Brax's first is at step 0
            "episodes": unread.pop("num_eval_envs", 128),
            "sample": True,
        },
    }
    return Imported(settings, notes + [f"{key}={value}: left out." for key, value in unread.items()])


def _convert_batch(unread: dict[str, Any], num_envs: int, notes: list[str]) -> dict[str, Any]:
    """Converts Brax's batch, which is `batch_size x num_minibatches` unrolls from `num_envs` envs."""
    length, minibatches = unread.pop("unroll_length", 10), unread.pop("num_minibatches", 16)
    unrolls = unread.pop("batch_size", 32) * minibatches // num_envs  # Brax requires that it divides
    if unrolls > 1:
        notes.append(
            f"unroll_length={length}: each env's {unrolls} unrolls in a batch are one rollout, "
            "so advantages look further ahead."
        )
    return {"rollout_steps": length * unrolls, "minibatches": minibatches}


def _convert_network(unread: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    network = {
        "hidden": list(unread.pop("policy_hidden_layer_sizes", [32] * 4)),
        "critic_hidden": list(unread.pop("value_hidden_layer_sizes", [256] * 5)),
        "activation": "swish",
        "squash": True,
        "state_dependent_std": True,
        "log_std_init": _LOG_STD_INIT,
    }
    actor_key, critic_key = unread.pop("policy_obs_key", "state"), unread.pop("value_obs_key", "state")
    if critic_key != actor_key:
        network["critic_only"] = [critic_key]
        notes.append(f"value_obs_key={critic_key}: the critic reads {actor_key} as well.")
    notes += [f"network_factory.{key}={value}: left out." for key, value in unread.items()]
    return network
