"""Tells a command's own process, which ppo_jax may tune, from a user's program that calls ppo_jax."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def is_command() -> bool:
    """Returns whether Python was started as `ppo-jax` or `python -m ppo_jax...`, and not with a script."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return spec.name.startswith("ppo_jax.")
    return Path(getattr(main, "__file__", "")).name == "ppo-jax"


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """Spares a command the garbage collector's passes over what this block imports, now and at exit."""
    if not is_command():
        yield
        return
    # numpy and scipy each start a thread on every core, which otherwise spins for 2**28 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
