"""Imports a user's flax module, as `network.encoder` or `network.module`, and tries it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import imports, variables

_STATELESS_HINT = "It may hold only parameters and draw nothing: use LayerNorm or GroupNorm, and no Dropout."


def load(address: str, kwargs: Mapping[str, Any], setting: str) -> functools.partial[nn.Module]:
    """Returns a function that makes the module at `address`, with `kwargs` as its fields."""
    module = _resolve(address, setting)
    fields = [field.name for field in dataclasses.fields(module) if field.name not in ("name", "parent")]
    for name in kwargs:
        if name not in fields:
            hint = suggest(name, fields) if fields else "It takes none."
            raise UsageError(f"{setting}_kwargs.{name} is not a field of {module.__name__}. {hint}")
    return functools.partial(module, **variables.expanded(kwargs, f"{setting}_kwargs"))


def _resolve(address: str, setting: str) -> type[nn.Module]:
    try:
        module = imports.resolve(address, setting, _is_module)
    except UsageError:
        place, _, name = address.partition(":")
        if place != "__main__" or not name:
            raise
        raise UsageError(
            f"{setting} is {address}, but the program that is running defines no {name}. For a new "
            f"run, name the {setting.removeprefix('network.')}'s file: path/script.py:{name}. For a stored "
            "run, use the models in its exports/ folder, which need no code, or run the command in the "
            "folder of script.py as:\n"
            f'  python -c "from script import {name.partition(".")[0]}; '
            'from ppo_jax.__main__ import main; exit(main())" COMMAND ARGUMENTS'
        ) from None
    if not _is_module(module):
        raise UsageError(f"{setting}: {address} must be a subclass of flax.linen.Module.")
    return module


def _is_module(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def trace(make: functools.partial[nn.Module], label: str, obs: Any, *arguments: Any, hint: str = "") -> Any:
    """Returns the shapes of a module's result. Raises `UsageError` if it fails, or is not stateless.

    Args:
        label: Starts each message, as in "The encoder Pooling".
        obs: The shapes of its first argument. The other `arguments` are passed as they are.
        hint: Ends the message if it fails.
    """

    def run(obs: Any) -> Any:
        state = make().init(jax.random.key(0), obs, *arguments)
        if collections := sorted(set(state) - {"params"}):
            raise UsageError(f"{label} keeps {collections[0]}. {_STATELESS_HINT}")
        return make().apply(state, obs, *arguments)

    try:
        return jax.eval_shape(run, obs)
    except UsageError:
        raise
    except flax.errors.InvalidRngError as error:
        raise UsageError(f"{label} draws random numbers. {_STATELESS_HINT}") from error
    except Exception as error:
        shapes = jax.tree.map(lambda x: ["batch", *x.shape[1:]], obs)
        raise UsageError(
            f"{imports.explain(label, error)}. It was given {shapes}. {hint}".rstrip()
        ) from error


def is_floats(result: Any) -> bool:
    """Returns whether a result of `trace` is one array of floats."""
    return hasattr(result, "shape") and jnp.issubdtype(result.dtype, jnp.floating)


def describe(result: Any) -> str:
    """Returns a result of `trace` in words, for a message."""
    return f"{result.dtype}{list(result.shape)}" if hasattr(result, "shape") else f"a {type(result).__name__}"
