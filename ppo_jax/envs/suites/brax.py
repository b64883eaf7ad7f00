"""Adapts Brax's envs, whose ids are `brax:ID`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from brax import envs

from ppo_jax.envs.base import Env, EnvParams
from ppo_jax.envs.suites import check_kwargs, constructor_arguments
from ppo_jax.envs.suites.physics import PhysicsEnv

_EPISODE_LENGTH = 1000  # what `brax.envs.create` gives every task


def tasks() -> list[str]:
    # Brax has no public list. `fast` is its own test fixture, and has no physics.
    return [task for task in envs._envs if task != "fast"]


def make(task: str, /, **kwargs: Any) -> Env:
    return BraxEnv(task, kwargs)


class BraxEnv(PhysicsEnv):
    """One Brax task. `kwargs` go to the task's constructor."""

    def __init__(self, task: str, kwargs: Mapping[str, Any]) -> None:
        known = [name for name in constructor_arguments(envs._envs[task]) if name != "sys"]
        check_kwargs(f"brax:{task}", kwargs, known)
        env = envs.get_environment(task, **kwargs)
        super().__init__(env, env.sys.mj_model, _EPISODE_LENGTH)

    def render(self, state: Any, params: EnvParams) -> np.ndarray:
        return self._render_pose(qpos=state.pipeline_state.q)
