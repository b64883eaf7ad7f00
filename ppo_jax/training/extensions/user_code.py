"""Loads and tries a user's loss, reward or optimizer, so that a mistake shows before training."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.policy import Policy
from ppo_jax.utils import imports, variables

EXAMPLE_ROWS = 7  # unlike any usual width, so that a result along the wrong axis shows


@contextlib.contextmanager
def explaining(setting: str) -> Iterator[None]:
    """Turns a failure of the user's code into a UsageError that points at its line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(imports.explain(f"Trying {setting}", error)) from error


def load(source: str, setting: str, kwargs: Mapping[str, Any]) -> Any:
    """Returns an instance of the class at `source`, or the function there, with `kwargs` given to it."""
    loaded, kwargs = imports.resolve(source, setting), variables.expanded(kwargs, setting)
    with explaining(setting):
        if inspect.isclass(loaded):
            return loaded(**kwargs)
        return functools.partial(loaded, **kwargs) if kwargs else loaded


def applies_to(behavior: str, chosen: str | None, policies: Mapping[str, Policy], setting: str) -> bool:
    """Returns whether an entry whose `behavior` is `chosen` is for this one. None stands for all."""
    if chosen is not None and chosen not in policies:
        raise UsageError(f"{setting}.behavior: the env has no behavior {chosen}. {suggest(chosen, policies)}")
    return chosen in (None, behavior)


def example_obs(policy: Policy) -> dict[str, jax.Array]:
    return policy.featurize.blank_obs(EXAMPLE_ROWS)


def check_shape(result: Any, shape: tuple[int, ...], what: str, hint: str) -> jax.Array:
    """Returns a user's result as float32, unless it has another shape, which would broadcast in silence."""
    if not isinstance(result, jax.Array | float | int) or jnp.shape(result) != shape:
        actual = (
            f"an array of shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        )
        raise UsageError(f"{what} returns {actual}. {hint}")
    return jnp.asarray(result, jnp.float32)
