"""Finds the arguments among the settings: the free-form values that are passed on to envs and users' code."""

from collections.abc import Callable
from typing import Any

from ppo_jax.config.extensions import BUILT_IN_REWARDS, CustomSignalConfig, LossConfig
from ppo_jax.config.values import Key

_OWN_KEYS = {"losses": LossConfig.model_fields, "rewards": CustomSignalConfig.model_fields}


def is_argument(key: Key) -> bool:
    """Returns whether a key is that of one whole argument, as `("env", "kwargs", "token")` is."""
    match key[2:] if key[:1] == ("behaviors",) else key:
        case ("env", "kwargs" | "params", _) | ("eval", "params", _) | ("curriculum", _, "params", _):
            return True
        case ("env", "wrappers", _, _, _) | ("ppo", "optimizer_kwargs", _):
            return True
        case ("network", "encoder_kwargs" | "module_kwargs", _):
            return True
        case ("losses" | "rewards" as section, entry, name):
            return name not in _OWN_KEYS[section] and (section == "losses" or entry not in BUILT_IN_REWARDS)
    return False


def map_arguments(function: Callable[[Any, Key], Any], settings: Any, key: Key = ()) -> Any:
    """Returns plain settings, or their part at `key`, with `function(value, key)` for each argument."""
    if is_argument(key):
        return function(settings, key)
    if isinstance(settings, dict):
        return {name: map_arguments(function, item, (*key, name)) for name, item in settings.items()}
    if isinstance(settings, list):
        return [map_arguments(function, item, (*key, index)) for index, item in enumerate(settings)]
    return settings
