"""This module reads action masks, by any of the conventions that Gymnasium envs follow."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from ppo_jax import spaces
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.utils.space_checks import invalid_mask

KEY = "action_mask"
_METHOD = "action_masks"

MaskReader = Callable[[Mapping[str, Any]], Any]  # from a step's info to the mask as the env gives it


def action_mask(env: gymnasium.Env, info: Mapping[str, Any]) -> np.ndarray | None:
    """Returns the choices that the next action may take, as bools with the branches end to end.

    Args:
        env: An env from `EnvFactory.make`.
        info: The info of its last reset or step.
    """
    read = find_reader(env, info)
    return None if read is None else MaskChecker(env.action_space)(read(info))


def find_reader(env: gymnasium.Env, info: Mapping[str, Any]) -> MaskReader | None:
    """Returns a function that reads this env's masks, from `info` or `action_masks`. None without any."""
    if info.get(KEY) is not None:
        return lambda info: info.get(KEY)
    if not env.has_wrapper_attr(_METHOD):
        return None
    if callable(method := env.get_wrapper_attr(_METHOD)):
        return lambda _: method()
    return lambda _: env.get_wrapper_attr(_METHOD)


class MaskChecker:
    """A MaskChecker flattens a mask of an action space, and raises `EnvApiError` unless it can be used."""

    def __init__(self, space: gymnasium.Space) -> None:
        branches = spaces.branches(space)
        self._space, self._choices, self._branch_starts = space, sum(branches), np.cumsum([0, *branches[:-1]])

    def __call__(self, raw_mask: Any) -> np.ndarray:
        if raw_mask is None:
            raise EnvApiError("gave an action mask at its first reset and none now. Give one at every step")
        mask = flattened(self._space, raw_mask)
        if mask.size != self._choices:
            raise EnvApiError(
                f"gave an action mask of {mask.size} values, and {self._space} has {self._choices} choices"
            )
        if not np.logical_or.reduceat(mask, self._branch_starts).all():
            raise EnvApiError("gave an action mask that allows no action. Allow one, or end the episode")
        return mask


def flattened(space: Any, mask: Any) -> np.ndarray:
    """Returns a mask as bools `[choices]`. It may be flat already, or nested as `space.sample` takes it."""
    if isinstance(mask, Mapping):
        parts = [flattened(space[key], mask[key]) for key in space.spaces if mask.get(key) is not None]
    elif isinstance(mask, tuple | list) and any(part is None or np.iterable(part) for part in mask):
        children = getattr(space, "spaces", [None] * len(mask))
        pairs = zip(children, mask, strict=False)
        parts = [flattened(child, part) for child, part in pairs if part is not None]
    else:
        flat = np.ravel(mask)
        if isinstance(space, MultiBinary) and flat.size == np.prod(space.shape):
            # 0 and 1 force a bit, and 2 leaves it free.
            flat, allowed = flat[flat != 2], np.stack([flat != 1, flat != 0], 1).ravel()
        else:
            allowed = flat.astype(bool)
        if problem := invalid_mask(flat):
            raise EnvApiError(f"gave {problem}")
        return allowed
    return np.concatenate(parts) if parts else np.zeros(0, bool)


def with_mask_in_info(env: gymnasium.Env) -> gymnasium.Env:
    """Makes a mask that is part of a Dict observation show in `info` as well."""
    space = env.observation_space
    return MaskFromObservation(env) if isinstance(space, Dict) and KEY in space.spaces else env


class MaskFromObservation(gymnasium.Wrapper):
    """This wrapper copies the observation's `action_mask` into `info`."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, {**info, KEY: obs[KEY]}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, KEY: obs[KEY]}
