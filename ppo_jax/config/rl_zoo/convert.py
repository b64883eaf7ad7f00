"""This module converts an entry of an RL Zoo PPO hyperparameter file to ppo_jax's settings.

What an entry leaves out is set explicitly to Stable-Baselines3's default, since ours differ. docs/from-sb3.md
has the mapping.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ppo_jax.config.load import validate_config
from ppo_jax.config.resolve import MAX_BATCH
from ppo_jax.config.rl_zoo.env import env_section
from ppo_jax.config.rl_zoo.network import network_section
from ppo_jax.config.rl_zoo.parse import Entry
from ppo_jax.config.values import SettingError, format_key

# For these settings only the name differs. Each maps to RL Zoo's name and default.
_RENAMED = {
    "gamma": ("gamma", 0.99),
    "gae_lambda": ("gae_lambda", 0.95),
    "entropy_coef": ("ent_coef", 0.0),
    "value_coef": ("vf_coef", 0.5),
    "max_grad_norm": ("max_grad_norm", 0.5),
    "target_kl": ("target_kl", None),
    "normalize_advantage": ("normalize_advantage", True),
}
_SCHEDULED = {"learning_rate": ("learning_rate", 3e-4), "clip": ("clip_range", 0.2)}
_ZOO_KEYS = {setting: zoo_key for setting, (zoo_key, _) in (_RENAMED | _SCHEDULED).items()} | {
    "log_std_init": "policy_kwargs",
    "seed": "seed",
}

_MAX_CORRELATION = 0.99

_HARMLESS = {"clip_range_vf": None, "callback": None, "vec_env_wrapper": None}
_REASONS = {
    "clip_range_vf": "The value loss is not clipped.",
    "callback": "Callbacks are passed to ppo_jax.Trainer, in Python.",
    "vec_env_wrapper": "Wrappers apply to single envs: see env.wrappers.",
    "device": "jax chooses the device.",
    "tensorboard_log": "TensorBoard's logs go in the run's directory.",
}


class Imported(NamedTuple):
    """An Imported is the result of converting one entry."""

    settings: dict[str, Any]
    notes: list[str]  # one line for each thing that was left out or changed


def convert(name: str, zoo_settings: Mapping[str, Any], built_in: Collection[str] = ()) -> Imported:
    """Converts the entry `name`. A bad value raises a SettingError that carries RL Zoo's key."""
    entry = Entry(dict(zoo_settings))
    settings: dict[str, Any] = {}
    if (seed := entry.take("seed")) is not None:
        settings["seed"] = seed
    if "n_timesteps" not in zoo_settings:
        entry.notes.append("There is no n_timesteps, so total_steps is set to 1,000,000.")
    settings["total_steps"] = entry.take_count("n_timesteps", 1_000_000)
    env = settings["env"] = env_section(entry, name, built_in)
    network = settings["network"] = network_section(entry)

    ppo = settings["ppo"] = _convert_batch(entry, env["num_envs"], network.get("memory"))
    for setting, (key, default) in _SCHEDULED.items():
        ppo[setting], ppo[f"{setting}_schedule"] = _convert_schedule(entry, key, default)
    ppo |= {setting: entry.take(key, default) for setting, (key, default) in _RENAMED.items()}
    ppo |= _convert_normalization(entry) | _convert_sde(entry, ppo["rollout_steps"])
    entry.finish(_HARMLESS, _REASONS)

    try:
        validate_config(settings | {"env": {}})  # env_section has checked the env's settings
    except SettingError as error:
        key = _ZOO_KEYS.get(str(error.key[-1]) if error.key else "", format_key(error.key))
        raise SettingError(f"{key} cannot be converted: {error}", (key,)) from None
    return Imported(settings, entry.notes)


def _convert_batch(entry: Entry, num_envs: int, memory: dict[str, Any] | None) -> dict[str, Any]:
    """Converts RL Zoo's minibatch size to a number of minibatches, and sets `memory`'s sequence length."""
    steps = entry.take_count("n_steps", 128 if memory else 2048)
    size = entry.take_count("batch_size", 128 if memory else 64)
    batch = num_envs * steps
    if batch > MAX_BATCH:
        raise entry.error("n_steps", steps, f"With n_envs, it is past the limit of {MAX_BATCH:,} steps.")
    small = [n for n in range(1, math.isqrt(batch) + 1) if batch % n == 0]
    nearest = min([*small, *(batch // n for n in small)], key=lambda divisor: abs(math.log(divisor / size)))
    if nearest != min(size, batch):
        entry.note(
            "batch_size", size, f"replaced by {nearest:,}, which divides the batch of {batch:,} steps."
        )
    if memory:
        memory["sequence_length"] = math.gcd(steps, nearest)  # RL Zoo's are as long as a minibatch allows
    return {
        "rollout_steps": steps,
        "epochs": entry.take_count("n_epochs", 10),
        "minibatches": batch // nearest,
    }


def _convert_schedule(entry: Entry, key: str, default: float) -> tuple[Any, str]:
    """Returns the initial value and the schedule, from a number or from text such as `lin_3e-4`."""
    value = entry.take(key, default)
    if not isinstance(value, str):
        return value, "constant"
    try:
        return float(value.removeprefix("lin_")), "linear" if value.startswith("lin_") else "constant"
    except ValueError:
        raise entry.error(key, value, "Give a number, or lin_3e-4 for one that falls to zero.") from None


def _convert_normalization(entry: Entry) -> dict[str, bool]:
    if isinstance(entry.unread.get("normalize"), bool | None):
        return dict.fromkeys(("normalize_obs", "normalize_reward"), bool(entry.take("normalize")))
    options = entry.take_part("normalize")
    flags = {f"normalize_{what}": options.take_flag(f"norm_{what}", True) for what in ("obs", "reward")}
    reasons = {"clip_obs": "The limit is 10.", "clip_reward": "Rewards are scaled, and never clipped."}
    options.finish({"clip_obs": 10}, reasons)
    return flags


def _convert_sde(entry: Entry, rollout_steps: int) -> dict[str, float]:
    """Replaces gSDE, which holds its noise for some steps, by correlated noise that fades over as many."""
    hold_steps = entry.take("sde_sample_freq", -1)
    if not entry.take_flag("use_sde", False):
        return {}
    if type(hold_steps) is not int:
        raise entry.error("sde_sample_freq", hold_steps, "Give a whole number.")
    correlation = min(round(1 - 1 / (hold_steps if hold_steps > 0 else rollout_steps), 3), _MAX_CORRELATION)
    entry.note(
        "use_sde",
        True,
        f"replaced by ppo.noise_correlation={correlation}. gSDE's noise also grows with the last layer's "
        "output, so network.log_std_init may need to be higher.",
    )
    return {"noise_correlation": correlation}
