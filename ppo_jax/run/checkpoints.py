"""A checkpoint's arrays, through orbax: the one module that knows it.

Only orbax's blocking save and load are used, from our own writer thread. Its manager skips saves,
loses errors, takes no lock and does not sync, so commits and retention are ours.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from ppo_jax.errors import UsageError
from ppo_jax.run import catalog, files
from ppo_jax.run.catalog import Checkpoint

Arrays = dict[str, np.ndarray]

_in_use = threading.Lock()  # orbax numbers its operations by one counter for the whole process


def check_place(path: Path) -> None:
    for text in ("**", "\\"):
        if text in path.absolute().as_posix():
            raise UsageError(f"orbax cannot keep checkpoints under a name with {text} in it. Rename {path}.")


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Whole arrays reach this process first, so orbax needs no other, and none can hang in its barriers."""
    context = ocp.Context()
    # orbax assembles its packed format by an unescaped glob, which under "runs [old]" silently finds nothing.
    context.array.saving.use_ocdbt = "[" not in str(path.absolute())
    if jax.distributed.is_initialized():
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with _in_use, context:
        yield


def write(path: Path, record: Mapping[str, Any], arrays: Arrays) -> Checkpoint:
    """Commits a checkpoint by one rename, once all of it is on the disk."""
    with files.publishing(path) as draft:
        with _alone(path):
            ocp.save_checkpointables(draft.absolute(), {"state": arrays})
        (draft / catalog.RECORD).write_text(files.json_text(record), encoding="utf-8")
        catalog.write_checksums(draft)
    return Checkpoint(path, record)


def read(checkpoint: Checkpoint) -> Arrays:
    """Raises `catalog.Damaged` unless the files are as they were written."""
    check_place(checkpoint.path)
    Checkpoint.open(checkpoint.path)
    with _alone(checkpoint.path):
        loaded = ocp.load_checkpointables(checkpoint.path.absolute(), {"state": None})["state"]
    return {name: np.asarray(array) for name, array in loaded.items()}
