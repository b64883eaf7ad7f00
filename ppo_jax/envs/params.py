"""Resolves an env's traced params: its `default_params`, overridden by `env.params`."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_jax.envs.base import Env
from ppo_jax.errors import UsageError, suggest

# The dtype of a param, by the numpy kind of its default.
_DTYPES: dict[str, type] = {"b": np.bool_, "i": np.int32, "u": np.int32, "f": np.float32}


def resolve_params(env: Env, overrides: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns every param as a float32, int32 or bool array, with the type and shape of its default."""
    env_name, defaults = type(env).__name__, env.default_params
    if not isinstance(defaults, Mapping) or not all(isinstance(name, str) for name in defaults):
        raise UsageError(
            f"{env_name}.default_params is {reprlib.repr(defaults)}. "
            'Make it a dict of numbers by name, such as {"length": 5.0}.'
        )
    for name in overrides:
        check_name(env, f"env.params.{name}", name)
    params = {
        name: _convert_default(f"{env_name}.default_params[{name!r}]", value)
        for name, value in defaults.items()
    }
    for name, value in overrides.items():
        params[name] = convert_param(params[name], f"env.params.{name}", value)
    return params


def check_name(env: Env, setting: str, name: str) -> None:
    """Raises a `UsageError` about `setting` unless `name` is a param of the env."""
    if name not in env.default_params:
        hint = suggest(name, env.default_params) if env.default_params else "Its default_params is empty."
        raise UsageError(f"{setting} is not a param of {type(env).__name__}. {hint}")


def _convert_default(label: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        dtype = _DTYPES[array.dtype.kind]
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"{label} is {reprlib.repr(value)}, but a param is a number, a bool or an array of them. "
            "Pass anything else to the constructor, through env.kwargs."
        ) from None
    return convert_param(np.zeros(array.shape, dtype), label, array)


def convert_param(default: np.ndarray, label: str, value: Any) -> np.ndarray:
    """Returns `value` as an array with the dtype and shape of `default`.

    Raises a `UsageError` that calls the value `label` if the conversion would do more than round a float.
    """
    fact = f"{label} is {reprlib.repr(value)}"
    # As objects, so that numpy does not turn a bool or a string in a list into something else.
    array = np.asarray(value, object)
    if array.shape != default.shape:
        expected = f"a list of shape {default.shape}" if default.shape else "a single value"
        raise UsageError(f"{fact}, but it must be {expected}, like its default.")
    items = [item.item() if isinstance(item, np.generic) else item for item in array.flat]

    if default.dtype == np.bool_:
        if not all(isinstance(item, bool) for item in items):
            raise UsageError(f"{fact}, but it takes true or false, like its default.")
        return array.astype(np.bool_)
    if not all(type(item) in (int, float) and item == item for item in items):  # NaN differs from itself
        hint = " A ${NAME} here gives text: let the shell put the number in." * ("${" in fact)
        raise UsageError(f"{fact}, but it takes numbers, like its default.{hint}")
    if default.dtype == np.int32:
        low, high = np.iinfo(np.int32).min, np.iinfo(np.int32).max
        if not all(low <= item <= high and item == int(item) for item in items):
            raise UsageError(
                f"{fact}, but its default is an int, so it takes whole numbers that fit in int32. "
                "For other values, write the default as a float in default_params (5.0, not 5)."
            )
    elif any(float(np.finfo(np.float32).max) < abs(item) < float("inf") for item in items):
        raise UsageError(f"{fact}, which is too large for float32. The limit is 3.4e38.")
    return array.astype(default.dtype)
