"""Checking `env.kwargs` before a suite sees them, since its own errors offer no way out."""

import inspect
from collections.abc import Collection, Iterable

from ppo_jax.errors import UsageError, suggest


def constructor_arguments(cls: type) -> list[str]:
    """The names that a class takes, with those that it hands on to its bases as `**kwargs`."""
    names = []
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names


def check_names(id: str, given: Iterable[str], known: Collection[str], params: Collection[str] = ()) -> None:
    for name in given:
        if name in known:
            continue
        if name in ("episode_length", "max_steps_in_episode"):
            hint = "Set env.max_episode_steps."
        elif name in params:
            hint = f"It is a param: set env.params.{name}."
        else:
            hint = suggest(name, known) if known else "It takes none."
        raise UsageError(f"env.kwargs.{name} is not an argument of {id}. {hint}")
