"""This module adapts MuJoCo Playground's envs, whose ids are `playground:ID`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mujoco_playground import registry

from ppo_jax.envs.base import Env, EnvParams
from ppo_jax.envs.suites import check_kwargs
from ppo_jax.envs.suites.physics import PhysicsEnv
from ppo_jax.errors import UsageError


def tasks() -> list[str]:
    # Each category's list grows as users register envs; `registry.ALL_ENVS` does not.
    categories = (registry.dm_control_suite, registry.locomotion, registry.manipulation)
    return [task for category in categories for task in category.ALL_ENVS]


def make(task: str, /, **kwargs: Any) -> Env:
    return PlaygroundEnv(task, kwargs)


class PlaygroundEnv(PhysicsEnv):
    """A PlaygroundEnv is one MuJoCo Playground task. `kwargs` override the task's config."""

    def __init__(self, task: str, kwargs: Mapping[str, Any]) -> None:
        config, overrides = registry.get_default_config(task), dict(_flatten(kwargs))
        check_kwargs(f"playground:{task}", overrides, dict(_flatten(config.to_dict())))
        # Warp shares its buffers between envs, so one of them cannot be reset or restored alone.
        if overrides.get("impl", "jax") != "jax" or overrides.get("vision"):
            raise UsageError(
                "Playground runs on its jax physics here, without Warp and the vision that needs it. "
                "Leave out env.kwargs.impl and env.kwargs.vision."
            )
        for name in ("episode_length", "action_repeat"):
            if type(value := overrides.get(name, 1)) is not int or value < 1:
                raise UsageError(f"env.kwargs.{name} is {value!r}. Give a whole number of at least 1.")
        config.update_from_flattened_dict(overrides | {"impl": "jax"})
        env = registry.load(task, config)
        super().__init__(env, env.mj_model, config.episode_length, config.get("action_repeat", 1))

    def render(self, state: Any, params: EnvParams) -> np.ndarray:
        return self._render_pose(
            qpos=state.data.qpos, mocap_pos=state.data.mocap_pos, mocap_quat=state.data.mocap_quat
        )


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested dict with its dotted key."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
