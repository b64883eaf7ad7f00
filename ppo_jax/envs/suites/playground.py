"""`playground:ID`, for MuJoCo Playground."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mujoco_playground import registry

from ppo_jax.envs.base import Env
from ppo_jax.envs.suites.arguments import check_names
from ppo_jax.envs.suites.physics import Params, PhysicsEnv
from ppo_jax.errors import UsageError


def tasks() -> list[str]:
    # Each part's list grows as users register envs; `registry.ALL_ENVS` does not.
    parts = (registry.dm_control_suite, registry.locomotion, registry.manipulation)
    return [task for part in parts for task in part.ALL_ENVS]


def make(task: str, /, **kwargs: Any) -> Env:
    return PlaygroundEnv(task, kwargs)


class PlaygroundEnv(PhysicsEnv):
    """`kwargs` override the task's config."""

    def __init__(self, task: str, kwargs: Mapping[str, Any]) -> None:
        config, overrides = registry.get_default_config(task), dict(_dotted(kwargs))
        check_names(f"playground:{task}", overrides, dict(_dotted(config.to_dict())))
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

    def render(self, state: Any, params: Params) -> np.ndarray:
        return self._draw(
            qpos=state.data.qpos, mocap_pos=state.data.mocap_pos, mocap_quat=state.data.mocap_quat
        )


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
