"""Recognizes the config files of other trainers, so that an error can say what the file is."""

import re
from collections.abc import Mapping
from typing import Any

from ppo_jax.config.schema import Config

_ML_AGENTS_SECTIONS = {
    "default_settings",
    "environment_parameters",
    "env_settings",
    "engine_settings",
    "checkpoint_settings",
}
_ML_AGENTS_BEHAVIOR_KEYS = {
    "trainer_type",
    "max_steps",
    "hyperparameters",
    "network_settings",
    "reward_signals",
}


def is_ml_agents(settings: Mapping[str, Any]) -> bool:
    """Returns whether a file's settings are a trainer config of Unity ML-Agents."""
    behaviors = _sections(settings.get("behaviors")).values()
    return (
        is_older_ml_agents(settings)
        or not _ML_AGENTS_SECTIONS.isdisjoint(settings)
        or any(not _ML_AGENTS_BEHAVIOR_KEYS.isdisjoint(behavior) for behavior in behaviors)
    )


def is_older_ml_agents(settings: Mapping[str, Any]) -> bool:
    """Returns whether the behaviors are at the top level and name their `trainer`, as they did at first."""
    return any(entry.get("trainer") in ("ppo", "sac") for entry in _sections(settings).values())


def rl_zoo_entries(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the sections that could be entries of RL Zoo: all but those of a ppo_jax config."""
    return {name: entry for name, entry in _sections(settings).items() if name not in Config.model_fields}


def is_rl_zoo(settings: Mapping[str, Any]) -> bool:
    """Returns whether a file's settings are hyperparameters of RL Zoo."""
    return any({"n_timesteps", "policy"} <= entry.keys() for entry in rl_zoo_entries(settings).values())


def _sections(settings: Any) -> dict[str, dict[str, Any]]:
    items = settings.items() if isinstance(settings, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, dict)}


def behavior_name(engine_name: str) -> str:
    """Returns a game's name of a behavior as one word, which can be a folder and a part of a setting."""
    name = re.sub(r"^-|[^\w-]", "_", engine_name)[:64]
    return name if name not in ("", "env") else f"{name}_"
