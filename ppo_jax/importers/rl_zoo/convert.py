"""Converts an entry of an RL Zoo PPO hyperparameter file to ppo_jax's settings.

What an entry leaves out is set explicitly to Stable-Baselines3's default, since ours differ. docs/from-sb3.md
has the mapping.
"""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ppo_jax.config.batch_shape import divisors
from ppo_jax.config.load import validate_config
from ppo_jax.config.resolve import MAX_BATCH
from ppo_jax.config.values import SettingError, format_key
from ppo_jax.importers.imported import Imported
from ppo_jax.importers.rl_zoo.env import action_scales, env_section
from ppo_jax.importers.rl_zoo.network import network_section
from ppo_jax.importers.rl_zoo.parse import Entry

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
    "value_clip": "clip_range_vf",
}

_MAX_CORRELATION = 0.99
# These have discrete actions. RL Zoo evaluates them by sampling, since the most likely action can repeat
# forever, as before FIRE or at a wall.
_SAMPLED_GAMES = r"atari|ALE/.*|.*NoFrameskip-v\d|MiniGrid-.*"
# PPO has none of these, which belong to A2C, ARS, DQN, SAC, TD3, TRPO and the like.
_OTHER_ALGORITHMS_KEYS = {
    *("buffer_size", "learning_starts", "train_freq", "gradient_steps", "tau", "noise_type"),
    *("use_rms_prop", "n_delta", "cg_max_steps", "n_critic_updates"),
}

_HARMLESS = {"callback": None, "vec_env_wrapper": None}
_REASONS = {
    "callback": "Callbacks are passed to ppo_jax.Trainer, in Python.",
    "vec_env_wrapper": "Wrappers apply to single envs: see env.wrappers.",
    "device": "jax chooses the device.",
    "tensorboard_log": "TensorBoard's logs go in the run's directory.",
}


def convert(name: str, zoo_settings: Mapping[str, Any]) -> Imported:
    """Converts the entry `name`. A bad value raises a SettingError that carries RL Zoo's key."""
    entry = Entry(dict(zoo_settings))
    if other_keys := sorted(_OTHER_ALGORITHMS_KEYS.intersection(zoo_settings)):
        entry.notes.append(
            f"This entry has {other_keys[0]}, so it was tuned for another algorithm, and may not suit PPO."
        )
    settings: dict[str, Any] = {}
    if (seed := entry.take("seed")) is not None:
        settings["seed"] = seed
    if "n_timesteps" not in zoo_settings:
        entry.notes.append("There is no n_timesteps, so total_steps is set to 1,000,000.")
    settings["total_steps"] = entry.take_count("n_timesteps", 1_000_000)
    env, clips_rewards = env_section(entry, name)
    settings["env"] = env
    network = settings["network"] = network_section(entry)

    ppo = settings["ppo"] = ppo_section(entry, env["num_envs"], network.get("memory"))
    ppo["normalize_reward"] |= clips_rewards  # or a game's raw score would swamp the policy's loss
    entry.finish(_HARMLESS, _REASONS)

    try:
        validate_config(settings | {"env": {}})  # env_section has checked the env's settings
    except SettingError as error:
        key = _ZOO_KEYS.get(str(error.key[-1]) if error.key else "", format_key(error.key))
        raise SettingError(f"{key} cannot be converted: {error}", (key,)) from None

    if re.fullmatch(_SAMPLED_GAMES, name):
        settings["eval"] = {"sample": True}
    else:
        scales = action_scales(env["id"]) if "id" in env else None
        may_differ = bool(zoo_settings.get("env_kwargs") or zoo_settings.get("env_wrapper"))
        network["log_std_init"] = _convert_log_std(entry, network["log_std_init"], scales, may_differ)
    return Imported(settings, entry.notes)


def ppo_section(entry: Entry, num_envs: int, memory: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the `ppo` section, and sets the sequence length of any `memory`."""
    ppo = _convert_batch(entry, num_envs, memory)
    for setting, (key, default) in _SCHEDULED.items():
        ppo[setting], ppo[f"{setting}_schedule"] = _convert_schedule(entry, key, default)
    ppo |= {setting: entry.take(key, default) for setting, (key, default) in _RENAMED.items()}
    ppo |= _convert_value_clip(entry) | _convert_normalization(entry)
    return ppo | _convert_sde(entry, ppo["rollout_steps"])


def _convert_log_std(entry: Entry, log_std: float, scales: Sequence[float] | None, may_differ: bool) -> float:
    """Converts `log_std_init` from the env's units to ours, in which half an action's range is 1.

    Args:
        scales: Half the range of each continuous action, or None if that is unknown.
        may_differ: Whether the entry has arguments or wrappers, which `scales` does not take into account.
    """
    units = "Its unit is half the action's range here, and the env's own in Stable-Baselines3."
    if scales is None:
        entry.note(
            "log_std_init",
            log_std,
            f"kept, since the env's action space is not known. {units} "
            "For continuous actions from low to high, subtract ln((high - low) / 2).",
        )
        return log_std
    if not scales:
        return log_std
    converted = log_std
    if any(scale != 1 for scale in scales):
        converted = round(log_std - statistics.fmean(map(math.log, scales)), 3)
        spread = "the same noise" if len(set(scales)) == 1 else "the same noise on average, as ranges differ"
        entry.note("log_std_init", log_std, f"replaced by {converted}, which gives {spread}. {units}")
    if may_differ:
        entry.note(
            "log_std_init",
            log_std,
            "converted for the env's own bounds. If env_kwargs or env_wrapper widen them k times, "
            "subtract ln(k).",
        )
    return converted


def _convert_batch(entry: Entry, num_envs: int, memory: dict[str, Any] | None) -> dict[str, Any]:
    """Converts RL Zoo's minibatch size to a number of minibatches, and sets `memory`'s sequence length."""
    steps = entry.take_count("n_steps", 128 if memory else 2048)
    size = entry.take_count("batch_size", 128 if memory else 64)
    batch = num_envs * steps
    if batch > MAX_BATCH:
        raise entry.error("n_steps", steps, f"With n_envs, it is past the limit of {MAX_BATCH:,} steps.")
    nearest = min(divisors(batch), key=lambda divisor: abs(math.log(divisor / size)))
    if nearest != min(size, batch):
        entry.note(
            "batch_size", size, f"replaced by {nearest:,}, which divides the batch of {batch:,} steps."
        )
    if memory:
        memory["sequence_length"] = math.gcd(steps, nearest)  # RL Zoo's are as long as a minibatch allows
        if memory["sequence_length"] < min(steps, nearest):
            entry.note(
                "batch_size",
                size,
                f"gradients flow back through {memory['sequence_length']} steps, since "
                "network.memory.sequence_length must divide both this and n_steps.",
            )
    return {
        "rollout_steps": steps,
        "epochs": entry.take_count("n_epochs", 10),
        "minibatches": batch // nearest,
    }


def _convert_schedule(entry: Entry, key: str, default: float | None) -> tuple[Any, str]:
    """Returns the initial value and the schedule, from a number or from text such as `lin_3e-4`."""
    value = entry.take(key, default)
    if not isinstance(value, str):
        return value, "constant"
    try:
        return float(value.removeprefix("lin_")), "linear" if value.startswith("lin_") else "constant"
    except ValueError:
        raise entry.error(key, value, "Give a number, or lin_3e-4 for one that falls to zero.") from None


def _convert_value_clip(entry: Entry) -> dict[str, Any]:
    value, schedule = _convert_schedule(entry, "clip_range_vf", None)
    if value is None or (isinstance(value, int | float) and value < 0):  # RL Zoo's other way to turn it off
        return {}
    entry.note(
        "clip_range_vf",
        value,
        "the loss is the larger of the clipped and the unclipped error, and not the clipped one alone."
        + " The range stays constant." * (schedule != "constant"),
    )
    return {"value_clip": value}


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
