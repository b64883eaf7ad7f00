"""Adapts the envs of other JAX libraries to `Env`.

Each suite has a module with `tasks()` and `make(task, **kwargs)`, which is imported only when one of its envs
is asked for. An adapter calls its suite's raw reset and step. The suites' auto-reset wrappers are not used,
since they lose the final observation, merge termination with truncation, or start every episode from the
same state.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Iterable
from types import ModuleType

from ppo_jax.envs.base import Env
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import imports

# The package of each suite. A suite's name is both the prefix of its env ids and the pip extra.
PACKAGES = {"gymnax": "gymnax", "brax": "brax", "playground": "mujoco_playground", "pgx": "pgx"}


def find(suite: str, task: str) -> Callable[..., Env]:
    """Returns the constructor of the env `suite:task`, which takes `env.kwargs`."""
    return functools.partial(adapter_for(suite, task).make, task)


def adapter_for(suite: str, task: str) -> ModuleType:
    """Returns a suite's adapter. Raises UsageError unless the suite is installed and has the task."""
    install = f"pip install 'ppo-jax[{suite}]'"
    try:
        adapter = importlib.import_module(f"{__name__}.{suite}")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] == PACKAGES[suite]:
            raise UsageError(
                f"{suite}:{task} needs a package that is not installed. Run: {install}"
            ) from None
        failure = imports.explain(f"Importing {PACKAGES[suite]}", error)
        raise UsageError(f"{failure}\nTo get versions that work together, run: {install}") from error
    if task not in adapter.tasks():
        raise UsageError(f"{suite} has no env {task or 'without a name'}. {suggest(task, adapter.tasks())}")
    return adapter


def constructor_arguments(cls: type) -> list[str]:
    """Returns the names of a class's arguments, with those that it passes to its bases as `**kwargs`."""
    names = []
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names


def check_kwargs(
    env_id: str, kwargs: Iterable[str], known: Collection[str], params: Collection[str] = ()
) -> None:
    """Refuses a key of `env.kwargs` that is not `known`, with a hint that Python's own error lacks."""
    for name in kwargs:
        if name in known:
            continue
        if name in ("episode_length", "max_steps_in_episode"):
            hint = "Set env.max_episode_steps."
        elif name in params:
            hint = f"It is a param: set env.params.{name}."
        else:
            hint = suggest(name, known) if known else "It takes none."
        raise UsageError(f"env.kwargs.{name} is not an argument of {env_id}. {hint}")
