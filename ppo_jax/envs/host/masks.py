"""This module reads action masks, by any of the conventions that Gymnasium envs follow."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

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
    return None if read is None else flattened(env.action_space, read(info))


def find_reader(env: gymnasium.Env, info: Mapping[str, Any]) -> MaskReader | None:
    """Returns a function that reads this env's masks, from `info` or `action_masks`. None without any."""
    if info.get(KEY) is not None:
        return lambda info: info.get(KEY)
    if not env.has_wrapper_attr(_METHOD):
        return None
    if callable(method := env.get_wrapper_attr(_METHOD)):
        return lambda _: method()
    return lambda _: env.get_wrapper_attr(_METHOD)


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
            return np.stack([flat != 1, flat != 0], 1).ravel()  # 0 and 1 force a bit, and 2 leaves it free
        return flat.astype(bool)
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
