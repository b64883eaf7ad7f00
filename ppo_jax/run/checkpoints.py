"""Writes and reads a checkpoint's arrays. It is the only module that uses orbax.

It uses only orbax's blocking save and load. orbax's checkpoint manager skips saves, loses errors, takes no
lock and does not sync, so `run.writer` does the commits and the retention.
"""

import threading
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as v0
from orbax.checkpoint import v1 as ocp

from ppo_jax.errors import UsageError
from ppo_jax.run import index, orbax_errors
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import CheckpointRecord
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files

_orbax_lock = threading.Lock()  # orbax numbers its operations by one counter for the whole process


def check_path(path: Path) -> None:
    """Raises UsageError if orbax cannot work under `path`."""
    for text in ("**", "\\"):
        if text in path.absolute().as_posix():
            raise UsageError(f"orbax cannot keep checkpoints under a name with {text} in it. Rename {path}.")


def _save(folder: Path, arrays: Arrays) -> None:
    """Saves from this process alone. It has the whole arrays, so no other host can hang in a barrier."""
    # orbax assembles its packed format by an unescaped glob, which under "runs [old]" silently finds nothing.
    packed = "[" not in str(folder)
    if not jax.distributed.is_initialized():
        context = ocp.Context()
        context.array.saving.use_ocdbt = packed
        with context:
            return ocp.save_checkpointables(folder, {"state": arrays})
    # The v1 call runs a collective on all hosts' devices, whatever it is told. The older one does not.
    single_process = v0.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    state = v0.PyTreeCheckpointHandler(
        use_ocdbt=packed, use_zarr3=True, multiprocessing_options=single_process
    )
    handler = v0.CompositeCheckpointHandler(
        composite_options=v0.CompositeOptions(single_process), state=state
    )
    with v0.Checkpointer(handler, multiprocessing_options=single_process) as checkpointer:
        checkpointer.save(folder, v0.args.Composite(state=v0.args.PyTreeSave(arrays)))


def write(path: Path, record: CheckpointRecord, arrays: Arrays) -> Checkpoint:
    """Commits a checkpoint by one rename, once all of it is on the disk."""
    with files.publishing(path) as draft:
        with _orbax_lock, orbax_errors.as_one_error():
            _save(draft.absolute(), arrays)
        (draft / index.RECORD).write_text(record.text(), encoding="utf-8")
        index.write_checksums(draft)
    return Checkpoint(path, record)


def read(checkpoint: Checkpoint) -> Arrays:
    """Returns a checkpoint's arrays. Raises `index.Damaged` unless the files are as they were written."""
    check_path(checkpoint.path)
    Checkpoint.open(checkpoint.path)
    context = ocp.Context()
    if jax.distributed.is_initialized():
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with _orbax_lock, context:
        loaded = ocp.load_checkpointables(checkpoint.path.absolute(), {"state": None})["state"]
    return {name: np.asarray(array) for name, array in loaded.items()}
