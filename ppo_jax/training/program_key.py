"""Says which settings decide a compiled program, so that runs can share one, in a sweep or on disk."""

import json
from typing import Any

import jax

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.envs.ids import BUILT_IN_IDS
from ppo_jax.utils import devices, process, variables
from ppo_jax.utils.kept import Kept

# Runs may differ in these settings, and in `Hyperparams`, and still share a program.
_PER_RUN_SETTINGS = ("seed", "total_steps", "env.params.", "checkpoint.", "logging.", "eval.every_steps")
# These `Hyperparams` change the program when they are off.
_SWITCHES = ("target_kl", "noise_correlation", "value_clip")


def program_key(config: Config) -> str:
    """Returns, as text, the settings of a resolved config that its compiled program depends on."""
    return json.dumps(_program_settings(config))


def kept_for(config: Config) -> Kept:
    """Returns what earlier starts have traced for these settings, if the settings decide it completely.

    They do not once a user's code or file takes part, since code may read a file, the clock or anything else.
    """
    settings = _program_settings(config)
    is_decided = (
        process.is_command()
        and config.env.id in BUILT_IN_IDS
        and not any(":" in str(value) for value in jax.tree.leaves(settings))  # as in file.py:Name
        and not variables.names_in(settings)
        and not any(value for key, value in settings.items() if key.endswith(("demos", "teacher")))
        and config.kernels != "fused"  # which are tuned by timing them
        and devices.uses_own_cache()
        and jax.default_backend() == "cpu"
        and jax.device_count() == 1
    )
    return Kept((settings, config.env.params) if is_decided else None)


def _program_settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in dotted(config.model_dump()).items():
        section, name = ["", *key.split(".")][-2:]
        if section == "ppo" and name in Hyperparams._fields:
            settings[key] = bool(value) if name in _SWITCHES else None
        elif not key.startswith(_PER_RUN_SETTINGS):
            settings[key] = value
    return settings
