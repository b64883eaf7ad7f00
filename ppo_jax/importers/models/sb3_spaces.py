"""Reads the spaces that Stable-Baselines3 has pickled, and compares them with the env's."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.importers.models.pickles import as_array, as_dict, as_dtype, name_of
from ppo_jax.spaces import short_text

_CHECK = "Give the env that it was trained in, with the same wrappers in env.wrappers."


def as_space(pickled: object) -> Space:
    """Returns a space of Gymnasium, or of the Gym before it."""
    kind, state = name_of(pickled).rpartition(".")[2], as_dict(pickled)
    match kind:
        case "Dict":
            return Dict([(key, as_space(x)) for key, x in as_dict(state["spaces"]).items()])
        case "Box":
            dtype: Any = as_dtype(state["dtype"])
            return Box(as_array(state["low"]), as_array(state["high"]), dtype=dtype)
        case "Discrete":
            return Discrete(int(as_array(state["n"])), start=int(as_array(state.get("start", 0))))
        case "MultiDiscrete":
            return MultiDiscrete(
                as_array(state["nvec"]), start=as_array(state["start"]) if "start" in state else None
            )
        case "MultiBinary":
            return MultiBinary([int(as_array(size)) for size in state.get("_shape") or state["shape"]])
    raise ValueError(f"it has a {kind} as a space")


def is_image(leaf: Space) -> bool:
    """Returns whether Stable-Baselines3 divides a leaf by 255."""
    is_bytes = isinstance(leaf, Box) and leaf.dtype == np.uint8
    return is_bytes and len(leaf.shape) == 3 and not leaf.low.any() and bool((leaf.high == 255).all())  # type: ignore[attr-defined, arg-type]


def check_action_space(saved: Space, env: Space) -> None:
    is_same = type(saved) is type(env) and saved.shape == env.shape
    if isinstance(saved, Box) and isinstance(env, Box) and is_same:
        is_same = np.allclose([saved.low, saved.high], [env.low, env.high], rtol=1e-6, atol=0)
    if not is_same or spaces.choice_ranges(saved) != spaces.choice_ranges(env):
        raise UsageError(
            f"The model's actions are {short_text(saved)}, and the env's are {short_text(env)}. {_CHECK}"
        )
    _refuse_other_starts(env)


def flattening_orders(saved: Space, env: Space) -> dict[str, np.ndarray]:
    """Returns `Network.orders`, for the images that Stable-Baselines3 has transposed.

    Raises UsageError unless the env has the observation that the model took.
    """
    was, now, orders = spaces.leaves(saved, "obs"), spaces.leaves(env, "obs"), {}
    refusal = UsageError(
        f"The model takes {short_text(saved)}, and the env gives {short_text(env)}. {_CHECK} "
        "For VecFrameStack, that is gymnasium.wrappers:FrameStackObservation, with padding_type: zero."
    )
    if was.keys() != now.keys():
        raise refusal
    for name, old in was.items():
        new, shape = now[name], now[name].shape or ()
        if type(old) is not type(new) or spaces.choice_ranges(old) != spaces.choice_ranges(new):
            raise refusal
        if (old.dtype == np.uint8) != (new.dtype == np.uint8) or math.prod(old.shape or ()) != math.prod(
            shape
        ):
            raise refusal
        # `VecFrameStack` joins frames along an axis, where Gymnasium's wrapper adds one in front.
        is_stacked = len(shape) == len(old.shape or ()) + 1 and (len(shape) == 2 or is_image(old))
        if is_image(new) and old.shape == (shape[2], *shape[:2]) and np.argmin(shape) != 0:
            orders[name] = np.arange(math.prod(shape)).reshape(shape).transpose(2, 0, 1).ravel()
        elif is_stacked and len(shape) == 4 and old.shape and old.shape[1:] == shape[1:3]:
            orders[name] = np.arange(math.prod(shape)).reshape(shape).transpose(0, 3, 1, 2).ravel()
        elif old.shape != shape and not (is_stacked and (old.shape or ())[1:] == shape[2:]):
            raise refusal
    _refuse_other_starts(env)
    return orders


def _refuse_other_starts(space: Space) -> None:
    if any(start for _, start in spaces.choice_ranges(space)):
        raise UsageError(
            f"Stable-Baselines3 counts choices from 0, and the env has {short_text(space)}. {_CHECK}"
        )
