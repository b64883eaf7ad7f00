"""Adapts the envs of gymnax 0.0.9 and 1.x, whose ids are `gymnax:ID`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnax.environments import spaces as gymnax_spaces

from ppo_jax.envs import action_names
from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.suites import check_kwargs, constructor_arguments
from ppo_jax.errors import UsageError

_TIME_LIMIT_FIELD = "max_steps_in_episode"
_NO_TIME_LIMIT = 2**31 - 1
# The observation of these tasks depends on the time limit, so the limit cannot be lifted.
_OBSERVES_ITS_LIMIT = {"DiscountingChain-bsuite"}


def tasks() -> list[str]:
    return list(gymnax.registered_envs)


def make(task: str, /, **kwargs: Any) -> Env:
    return (MinAtarEnv if task.endswith("-MinAtar") else GymnaxEnv)(task, kwargs)


class GymnaxEnv(Env):
    """One gymnax task. Its params are the numeric fields of gymnax's params dataclass."""

    def __init__(self, task: str, kwargs: Mapping[str, Any]) -> None:
        try:
            self._env, self._defaults = gymnax.make(task, **kwargs)
        except TypeError:
            default_env, defaults = gymnax.make(task)
            check_kwargs(
                f"gymnax:{task}", kwargs, constructor_arguments(type(default_env)), _traced_fields(defaults)
            )
            raise
        self.observation_space = _to_gymnasium_space(self._env.observation_space(self._defaults))
        self.action_space = _to_gymnasium_space(self._env.action_space(self._defaults))
        self.action_names = action_names.of_task(task, self.action_space)
        self.max_episode_steps = int(getattr(self._defaults, _TIME_LIMIT_FIELD))
        self.default_params = _traced_fields(self._defaults)
        self.dt = float(self.default_params.get("dt", self.default_params.get("tau", 0))) or None

        # gymnax 0.0.9 reports its time limit as termination. Lifting it leaves only true terminations,
        # and `EnvBatch` applies the limit as truncation.
        if not hasattr(self._env, "is_truncated") and task not in _OBSERVES_ITS_LIMIT:
            self._defaults = self._defaults.replace(**{_TIME_LIMIT_FIELD: _NO_TIME_LIMIT})

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, TimeStep]:
        obs, state = self._env.reset_env(key, self._defaults.replace(**params))
        return state, TimeStep(obs)

    def step(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> tuple[Any, TimeStep]:
        obs, state, reward, ended, _ = self._env.step_env(
            key, state, action, self._defaults.replace(**params)
        )
        return state, TimeStep(obs, jnp.squeeze(reward), jnp.asarray(ended, bool).squeeze())


class MinAtarEnv(GymnaxEnv):
    """A game whose observation is a grid with one binary channel for each kind of object."""

    _PIXELS_PER_CELL = 40

    def render(self, state: Any, params: EnvParams) -> np.ndarray:
        from matplotlib import colormaps

        grid = np.asarray(jax.jit(self._env.get_obs)(state)) > 0
        picture = np.full((*grid.shape[:2], 3), 32, np.uint8)
        for channel in reversed(range(grid.shape[2])):  # the player comes first, and is drawn on top
            picture[grid[..., channel]] = colormaps["tab10"](channel, bytes=True)[:3]
        return picture.repeat(self._PIXELS_PER_CELL, 0).repeat(self._PIXELS_PER_CELL, 1)


def _traced_fields(defaults: Any) -> dict[str, np.ndarray]:
    """Returns the numeric fields of a params dataclass that may be traced, apart from the time limit."""
    fields = {}
    for field in dataclasses.fields(defaults):
        value = getattr(defaults, field.name)
        is_numeric = isinstance(value, int | float | np.ndarray | jax.Array)
        if is_numeric and field.metadata.get("pytree_node", True) and field.name != _TIME_LIMIT_FIELD:
            fields[field.name] = np.asarray(value)
    return fields


def _to_gymnasium_space(space: Any) -> Space:
    match space:
        case gymnax_spaces.Discrete():
            return Discrete(int(space.n))
        case gymnax_spaces.Box():
            shape = tuple(int(size) for size in np.ravel(space.shape))
            low, high = (np.broadcast_to(np.float32(side), shape) for side in (space.low, space.high))
            return Box(low, high, shape, np.float32)
        case gymnax_spaces.Dict():
            return Dict({key: _to_gymnasium_space(part) for key, part in space.spaces.items()})
        case gymnax_spaces.Tuple():
            return Tuple([_to_gymnasium_space(part) for part in space.spaces])
    raise UsageError(f"gymnax's {type(space).__name__} space is not supported.")
