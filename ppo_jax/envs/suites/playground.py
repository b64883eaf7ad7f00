"""Adapts MuJoCo Playground's envs, whose ids are `playground:ID`."""

import contextlib
import copy
import io
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Dict
from mujoco_playground import registry
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from ppo_jax.config.values import dotted
from ppo_jax.envs.base import Env, EnvParams
from ppo_jax.envs.suites import check_kwargs
from ppo_jax.envs.suites.physics import PhysicsEnv
from ppo_jax.errors import UsageError

# From a model and a batch of keys, a batch of models, and a model with 0 for each field that has that axis.
Randomizer = Callable[[Any, jax.Array], tuple[Any, Any]]

_PPO_SETTINGS = (
    (registry.dm_control_suite, dm_control_suite_params),
    (registry.locomotion, locomotion_params),
    (registry.manipulation, manipulation_params),
)
_PRIVILEGED = "privileged_state"  # the key of what only the simulator knows, in every task that has such
_MODEL_FIELDS = "randomized_model"  # a key of the state's `info`
# The keys of `info` in which a task keeps its curriculum from one episode to the next: that of
# PandaRobotiqPushCube, and the one that Playground offers to any task.
_KEPT = {"curriculum_id", "AutoResetWrapper_preserve_info"}


def tasks() -> list[str]:
    # Each category's list grows as users register envs; `registry.ALL_ENVS` does not.
    return [task for category, _ in _PPO_SETTINGS for task in category.ALL_ENVS]


def make(task: str, randomize: bool = True, /, **kwargs: Any) -> Env:
    return PlaygroundEnv(task, kwargs, randomize)


def ppo_settings(task: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns Playground's arguments of Brax's PPO for a task, and the task's own config."""
    module = next(module for category, module in _PPO_SETTINGS if task in category.ALL_ENVS)
    try:
        settings = module.brax_ppo_config(task, "jax")
    except ValueError:
        raise UsageError(f"Playground has no PPO settings for {task}. Train it on the defaults.") from None
    return settings.to_dict(), registry.get_default_config(task).to_dict()


def domain_randomizer(task: str) -> Randomizer | None:
    """Returns Playground's domain randomizer for a task, if it has one."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a line if there is none
        return registry.get_domain_randomizer(task)


class PlaygroundEnv(PhysicsEnv):
    """One MuJoCo Playground task. `kwargs` override the task's config."""

    def __init__(self, task: str, kwargs: Mapping[str, Any], randomize: bool) -> None:
        config, overrides = registry.get_default_config(task), dotted(kwargs)
        check_kwargs(f"playground:{task}", overrides, dotted(config.to_dict()))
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
        randomizer = domain_randomizer(task) if randomize else None
        super().__init__(
            _RandomizedTask(env, randomizer) if randomizer else env,
            env.mj_model,
            config.episode_length,
            config.get("action_repeat", 1),
        )
        self._is_randomized = randomizer is not None
        if isinstance(self.observation_space, Dict) and _PRIVILEGED in self.observation_space.spaces:
            self._critic_only = (_PRIVILEGED,)

    def _carry_over(self, last_state: Any, state: Any) -> Any:
        return state.replace(
            info=state.info | {key: last_state.info[key] for key in _KEPT & state.info.keys()}
        )

    def render(self, state: Any, params: EnvParams) -> np.ndarray:
        return self._render_pose(
            qpos=state.data.qpos, mocap_pos=state.data.mocap_pos, mocap_quat=state.data.mocap_quat
        )


class _RandomizedTask:
    """Draws a physics model for each episode, and keeps what differs in the state."""

    def __init__(self, task: Any, randomizer: Randomizer) -> None:
        self._task, self._randomizer = task, randomizer
        self.dt, self.action_size = task.dt, task.action_size

    def reset(self, key: jax.Array) -> Any:
        model_key, reset_key = jax.random.split(key)
        models, axes = self._randomizer(self._task.mjx_model, model_key[None])
        batched = {path for path, _ in jax.tree.leaves_with_path(axes)}
        fields = {
            jax.tree_util.keystr(path, simple=True, separator="."): batch[0]
            for path, batch in jax.tree.leaves_with_path(models)
            if path in batched
        }
        state = self._with_model(fields).reset(reset_key)
        return state.replace(info=state.info | {_MODEL_FIELDS: fields})

    def step(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        fields = info.pop(_MODEL_FIELDS)
        state = self._with_model(fields).step(state.replace(info=info), action)
        return state.replace(info=state.info | {_MODEL_FIELDS: fields})

    def _with_model(self, fields: Mapping[str, jax.Array]) -> Any:
        task = copy.copy(self._task)
        task._mjx_model = self._task.mjx_model.tree_replace(fields)  # where Playground's own wrapper puts it
        return task
