"""ppo_jax is a fast PPO trainer that resumes exactly and turns every checkpoint into a verified ONNX model.

The names in `__all__` are the whole public API. They load on first use, so that `--help` and
playing an .onnx file never import jax.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.version import __version__

if TYPE_CHECKING:
    from ppo_jax.config.load import load_config
    from ppo_jax.config.schema import Config
    from ppo_jax.envs.base import Behavior, Env, MultiAgentEnv, TimeStep
    from ppo_jax.envs.to_gymnasium import to_gymnasium
    from ppo_jax.export.lowering.rules import register_onnx_rule
    from ppo_jax.inference.jax_policy import load_jax_policy
    from ppo_jax.inference.load import load_policy
    from ppo_jax.run.callbacks import STOP, Callback, Result
    from ppo_jax.sweeps.together import train_together
    from ppo_jax.training.trainer import Trainer

# This maps each lazily loaded name to the module that defines it.
_MODULES = {
    "STOP": "run.callbacks",
    "Behavior": "envs.base",
    "Callback": "run.callbacks",
    "Config": "config.schema",
    "Env": "envs.base",
    "MultiAgentEnv": "envs.base",
    "Result": "run.callbacks",
    "TimeStep": "envs.base",
    "Trainer": "training.trainer",
    "load_config": "config.load",
    "load_jax_policy": "inference.jax_policy",
    "load_policy": "inference.load",
    "register_onnx_rule": "export.lowering.rules",
    "to_gymnasium": "envs.to_gymnasium",
    "train_together": "sweeps.together",
}

__all__ = [
    "STOP",
    "Behavior",
    "Callback",
    "Config",
    "Env",
    "MultiAgentEnv",
    "Result",
    "TimeStep",
    "Trainer",
    "TrainingError",
    "UsageError",
    "__version__",
    "load_config",
    "load_jax_policy",
    "load_policy",
    "register_onnx_rule",
    "to_gymnasium",
    "train_together",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ppo_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ppo_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
