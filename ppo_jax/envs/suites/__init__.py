"""Envs of other JAX libraries, as `Env`s. No suite is imported until one of its envs is asked for.

Each adapter calls its suite's raw reset and step. The suites' own auto-resets will not do: they lose
the final observation, merge the two endings, or start every episode from the same state.
"""

import functools
import importlib
from collections.abc import Callable

from ppo_jax.envs.base import Env
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import imports

# The prefix of an id, which is also the name of the extra -> the package that the extra brings.
PACKAGES = {"gymnax": "gymnax", "brax": "brax", "playground": "mujoco_playground"}


def find(suite: str, task: str) -> Callable[..., Env]:
    """What to call with `env.kwargs` to make `suite:task`."""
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
    return functools.partial(adapter.make, task)
