"""Finds and reads action masks, by any of the conventions that envs follow."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from ppo_jax import spaces
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.utils.space_checks import invalid_mask

KEY = "action_mask"
METHOD = "action_masks"

MaskMethod = Callable[[], object]


def find(obs: object, info: object, method: MaskMethod | None = None) -> object:
    """Returns a mask as the env gives it: in the observation, the info or by `action_masks`. Else None.

    The arguments may be those of one agent, or of a whole batch.
    """
    for place in (obs, info):
        if isinstance(place, Mapping) and place.get(KEY) is not None:
            return place[KEY]
    return method() if method else None


def method_of(env: gymnasium.Env) -> MaskMethod | None:
    """Returns a single env's `action_masks`, which may also be a plain attribute."""
    if not env.has_wrapper_attr(METHOD):
        return None
    method = env.get_wrapper_attr(METHOD)
    return method if callable(method) else lambda: env.get_wrapper_attr(METHOD)


def checked(space: gymnasium.Space, choices: int, mask: object) -> np.ndarray:
    """Returns one agent's mask as bools `[choices]`. Raises `EnvApiError` unless it fits the action space."""
    if mask is None:
        raise EnvApiError("gave an action mask at its first reset and none now. Give one at every step")
    if (flat := flattened(space, mask)).size != choices:
        raise EnvApiError(f"gave an action mask of {flat.size} values, and {space} has {choices} choices")
    return flat


def checked_batch(space: gymnasium.Space, shape: tuple[int, ...], masks: Any, rows: np.ndarray) -> np.ndarray:
    """Returns some `rows` of a batch's masks, as `checked` does. `shape` is `[agents, choices]`."""
    if isinstance(masks, np.ndarray) and masks.shape == shape and masks.dtype.kind in "biuf":
        return flattened(None, masks[rows]).reshape(len(rows), shape[1])
    try:
        by_agent = [_row_of(masks, row) for row in rows.tolist()]
    except (IndexError, TypeError):
        raise EnvApiError(
            f"gave the action masks {masks!r:.200}. Give one for each of {shape[0]} agents"
        ) from None
    return np.array([checked(space, shape[1], mask) for mask in by_agent], bool).reshape(len(rows), shape[1])


def _row_of(masks: Any, row: int) -> object:
    """Returns one agent's mask. A vector env's info batches a dict key by key, and flags each as `_key`."""
    if isinstance(masks, Mapping):
        return {key: _row_of(part, row) for key, part in masks.items() if not key.startswith("_")}
    return None if masks is None else masks[row]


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
            return _of_switches(flat)
        return _as_bools(flat)
    return np.concatenate(parts) if parts else np.zeros(0, bool)


def _as_bools(mask: np.ndarray) -> np.ndarray:
    if problem := invalid_mask(mask):
        raise EnvApiError(f"gave {problem}")
    return mask.astype(bool)


def _of_switches(mask: np.ndarray) -> np.ndarray:
    """Returns whether each switch of a MultiBinary may be off and on, from one value for each.

    A bool says that it may be on. Numbers are Gymnasium's codes: 0 and 1 force it, and 2 leaves it free.
    """
    if mask.dtype == bool:
        return np.stack([np.ones_like(mask), mask], 1).ravel()
    _as_bools(mask[mask != 2])
    if mask.dtype != np.int8:  # which is all that `space.sample` takes
        _refuse_ambiguous(mask)
    return np.stack([mask != 1, mask != 0], 1).ravel()


def _refuse_ambiguous(mask: np.ndarray) -> None:
    if (mask == 1).any() and not (mask == 2).any():
        raise EnvApiError(
            f"gave the action mask {mask.tolist()!r:.100} as {mask.dtype} for a MultiBinary, where a 1 could "
            "allow a switch or force it on. Give a bool for each switch, true where it may be on, or two: "
            "whether it may be off, and whether it may be on"
        )


def is_in_observations(space: object) -> bool:
    return isinstance(space, Dict) and KEY in space.spaces


def is_masked(space: gymnasium.Space, mask: object) -> bool:
    """Returns whether an env with this action space, and this first mask, is trained with masks.

    The mask may be a batch's. As Gymnasium's codes, one of only 0 and 1 would leave the agent no choice at
    all, so it raises `EnvApiError`.
    """
    if isinstance(space, MultiBinary) and isinstance(mask, np.ndarray | tuple | list):
        values = np.asarray(mask)
        if values.dtype != bool and values.shape[-len(space.shape) :] == space.shape:
            _refuse_ambiguous(values)
    return bool(spaces.branches(space)) and mask is not None
