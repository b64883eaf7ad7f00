"""Checks the form of what an env returns, before anything is cast to fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.utils import space_checks

NEW_INTERFACE = (
    "Write reset(self, *, seed=None, options=None), which returns (obs, info), and step(self, action), "
    "which returns (obs, reward, terminated, truncated, info)"
)
# By the kind of a buffer's dtype, the kinds of value that can be written to it and be checked there.
_CHECKED_AFTERWARDS = {"f": "fiub", "i": "iub", "u": "b"}
WHOLE_BATCH = -1  # as the row of an `EnvError`
NON_FINITE_REWARD = "gave a reward that is NaN or infinite. Look for a division by zero or an overflow"


class EnvApiError(Exception):
    """The env broke its interface. The message is a clause on how."""


class NotFinite(EnvApiError):
    """The env gave NaN or infinity, as one that is written well may do now and then."""


class EnvMistake(UsageError):
    """A look at an env, before any training, has shown a mistake in it."""


class EnvError(Exception):
    """Says what went wrong with the env in `row` of a batch, as a clause that follows the env's name.

    Attributes:
        broke_api: The env gave something invalid, and did not fail by itself.
        is_fault: It may do better in another episode. By default that holds unless it `broke_api`.
        slots: By behavior, those whose episodes this ends, if they are not just those of the env in `row`.
        in_reset: It came with the start of an episode, so the step before it is sound.
    """

    def __init__(self, row: int, clause: str, broke_api: bool = False, is_fault: bool | None = None) -> None:
        super().__init__(clause)
        self.row, self.broke_api = row, broke_api
        self.is_fault = not broke_api if is_fault is None else is_fault
        self.slots: Mapping[str, np.ndarray] | None = None
        self.in_reset = False


def can_write(given: np.dtype, held: np.dtype) -> bool:
    """Returns whether values can go into a buffer without a cast that could hide a mistake."""
    return given is held or given.kind in _CHECKED_AFTERWARDS[held.kind] or given == held


def checked_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        is_old = isinstance(result, tuple) and len(result) == 4
        hint = ". It returns four values, as in old Gym" if is_old else ""
        raise EnvApiError(f"must return (obs, reward, terminated, truncated, info) from step{hint}")
    return result  # type: ignore[return-value]


def checked_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise EnvApiError("must return (obs, info) from reset, where info is a dict")
    return result[0], result[1]


def checked_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvApiError(f"gave the reward {reward!r:.200}, which is not one number") from None


def obs_leaves(space: Space, obs: Any, name: str = "obs") -> dict[str, np.ndarray]:
    """Returns an observation's leaves as arrays, in the dtypes that the env gave."""
    try:
        return {path: np.asarray(leaf) for path, leaf in spaces.flatten(space, obs, name).items()}
    except (LookupError, TypeError, ValueError):
        raise EnvApiError(f"gave the observation {obs!r:.200}, which does not fit {space}") from None


def check_leaf(leaf: spaces.Leaf, value: np.ndarray, name: str) -> None:
    """Raises unless `value` is one value that the leaf can hold."""
    if value.shape != leaf.shape:  # numpy would repeat it to fit
        raise EnvApiError(f"gave {name} of shape {value.shape}, and its observation_space says {leaf.shape}")
    check_values(leaf, value, name)


def check_values(leaf: spaces.Leaf, values: np.ndarray, name: str) -> None:
    """Raises unless the leaf can hold each of `values`, `[..., *leaf.shape]`."""
    if problem := space_checks.invalid_value(leaf, values, name):
        is_float = values.dtype.kind == spaces.dtype_of(leaf).kind == "f"
        raise (NotFinite if is_float else EnvApiError)(f"gave {problem}")


def checked_obs(space: Space, obs: Any, name: str = "obs") -> dict[str, np.ndarray]:
    """Returns an observation's leaves, once each has been checked."""
    values = obs_leaves(space, obs, name)
    for path, leaf in spaces.leaves(space, name).items():
        check_leaf(leaf, values[path], path)
    return values
