"""Knows the layout of a run directory, its run.json and its lock. It does not import jax."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from ppo_jax.config.load import dump_config
from ppo_jax.config.schema import Config
from ppo_jax.envs.identity.paths import journaled_marks
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.run import history, index
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import RunRecord, Unreadable
from ppo_jax.utils import files
from ppo_jax.utils.console import warn
from ppo_jax.utils.foreign_files import refuse_foreign_model
from ppo_jax.utils.json import read_record

RECORD = "run.json"
CONFIG = "config.yaml"
_LOCK = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without flock, or NFS without lockd

PathLike = str | os.PathLike[str]


def is_url(where: PathLike) -> bool:
    """Returns whether a place is a URL, also if `Path` has dropped one of its slashes."""
    return bool(re.match(r"\w[\w+.-]+:(/|:\w)", os.fspath(where))) and not os.path.exists(where)


def refuse_url(where: PathLike) -> None:
    """Raises UsageError if a run's directory was given as a URL."""
    if is_url(where):
        raise UsageError(
            "A run's directory is on this machine, and cannot be a URL. To keep the run in a bucket, give "
            "that URL as checkpoint.mirror. `train` then downloads the run, and `status`, `evaluate` and "
            "`export` take the URL itself."
        )


def is_run(path: Path) -> bool:
    return os.path.isfile(path / RECORD)


@dataclass
class RunDirectory:
    """A run on disk, with the contents of its run.json."""

    path: Path
    record: RunRecord

    @classmethod
    def open(cls, where: PathLike) -> "RunDirectory":
        """Reads a run, and changes nothing in it."""
        refuse_url(where)
        path = Path(where).expanduser()
        if not is_run(path):
            refuse_foreign_model(path, path)
            runs_inside = sorted(run.parent for run in path.glob(f"*/{RECORD}"))
            problem = "is not a run directory" if os.path.exists(path) else "does not exist"
            hint = (
                f"Did you mean {runs_inside[0]}?" if runs_inside else f"Give a directory that holds {RECORD}."
            )
            if runs_inside and "seed-" in runs_inside[0].name:
                problem, hint = "holds the runs of a sweep", f"Give one of them, such as {runs_inside[0]}."
            raise UsageError(f"{path} {problem}. {hint}")
        try:
            record = RunRecord.read((path / RECORD).read_bytes(), path / RECORD)
        except OSError as error:
            raise UsageError(f"{path / RECORD} cannot be read: {error.strerror}.") from None
        except Unreadable as error:
            steps = index.step_folders(path / "checkpoints")
            hint = f" Continue in a new directory, with --resume-from {steps[-1]}" if steps else ""
            raise UsageError(f"{error}{hint}") from None
        if marks := journaled_marks(path):
            task = record.task.model_copy(update={"written": sorted({*record.task.written, *marks})})
            record = record.model_copy(update={"task": task})
        return cls(path, record)

    @classmethod
    def write(cls, path: Path, record: RunRecord) -> "RunDirectory":
        """Writes run.json and config.yaml. The caller must hold the lock."""
        files.write_text(path / RECORD, record.text())
        files.write_text(path / CONFIG, dump_config(record.config()))
        return cls(path, record)

    def config(self) -> Config:
        """Returns the run's resolved settings."""
        return self.record.config()

    def save(self, **changes: object) -> None:
        """Changes keys of run.json, other than the settings. The caller must hold the lock."""
        self.record = self.record.model_copy(update=changes)
        files.write_text(self.path / RECORD, self.record.text())

    def check_owner(self, error: type[Exception] = TrainingError) -> None:
        """Raises unless the directory is still where it was, and no later trainer has written to it."""
        try:
            start_id = read_record((self.path / RECORD).read_bytes()).get("start_id")
        except (FileNotFoundError, NotADirectoryError):
            raise error(
                f"{self.path} was moved or deleted during training, which has stopped. If it was moved, "
                "continue with --run-dir and its new place"
            ) from None
        except (ValueError, TypeError, LookupError):  # it is written again at the end
            return
        if start_id != self.record.start_id:
            raise error(f"Another trainer or run has taken the place of {self.path}, so this one has stopped")

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    def checkpoints(self, verify: bool = False) -> list[Checkpoint]:
        """Returns the intact ones, oldest first. Those from before a change of the task have no score."""
        return [x.in_task(self.record.task_id) for x in index.intact(self.checkpoint_folder, verify)]

    def checkpoint(self, which: int | str = "latest") -> Checkpoint:
        """Returns the checkpoint at a step, or the `latest` or the `best`."""
        kept = self.checkpoints()
        if str(which).isascii() and str(which).isdigit() and (self.checkpoint_folder / str(which)).exists():
            return Checkpoint.open(self.checkpoint_folder / str(which), verify=False)
        if not kept:
            raise UsageError(f"{self.path} has no intact checkpoint yet. Let it train for longer.")
        if checkpoint := {"latest": kept[-1], "best": index.best(kept)}.get(str(which)):
            return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
        if which == "best":
            raise UsageError(
                f"No checkpoint of {self.path} has a score yet. Give latest, or one of: {steps}."
            )
        raise UsageError(f"{self.path} has no checkpoint {which}. Give latest, best, or one of: {steps}.")

    def model_folder(self, behavior: str) -> Path:
        return self.path / "exports" / behavior

    def model(self, behavior: str, step: int) -> Path:
        """Returns the path of the ONNX model that is exported from the checkpoint at `step`."""
        return self.model_folder(behavior) / f"step-{step}.onnx"

    def history_folder(self, behavior: str) -> Path:
        return self.model_folder(behavior) / history.FOLDER

    def history(self, behavior: str) -> dict[int, Path]:
        """Returns the models of `export.history` by step, oldest first."""
        return history.models_in(self.history_folder(behavior))

    def final_model(self, behavior: str) -> Path:
        """Returns the path of a behavior's model at the top of the run directory."""
        several = len(self.record.behaviors) > 1
        return self.path / (f"policy-{behavior}.onnx" if several else "policy.onnx")

    def in_use(self) -> bool:
        """Returns whether a trainer is running in this directory."""
        if self.record.status != "running":
            return False
        try:
            with filelock.FileLock(self.path / _LOCK, timeout=0, fallback_to_soft=False):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # we may not write or lock here, so the record is all that there is to go by
            return True


def check_vacant(path: Path, flag: str = "--run-dir") -> None:
    """Raises UsageError if a new run at `path` would mix with other files."""
    if os.path.exists(path) and not path.is_dir():
        raise UsageError(f"{path} is a file. Give {flag} a directory.")
    if others := sorted(p.name for p in path.glob("*") if p.name != _LOCK and files.PARTIAL not in p.name):
        raise UsageError(
            f"{path} is not empty (it holds {others[0]}) and is not a run, so it was left alone. "
            f"Give {flag} a new or empty directory."
        )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other trainers out. The operating system drops the lock when its holder dies."""
    # A soft lock would outlive a killed job, and block its requeue on another node.
    lock = filelock.FileLock(path / _LOCK, thread_local=False, fallback_to_soft=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.5)  # `in_use` holds it for an instant
    except filelock.Timeout:
        raise UsageError(
            f"Another trainer is running in {path}. Stop it, or give another --run-dir."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise UsageError(f"Cannot write to {path}: {error.strerror}. Give another --run-dir.") from None
        warn(
            f"The file system of {path} has no locks, so a second trainer cannot be refused. If one starts "
            "there, the first one stops."
        )
    try:
        yield
    finally:
        lock.release()


def find_checkpoint(where: PathLike) -> Checkpoint:
    """Opens a checkpoint's directory, a run's latest checkpoint, or `RUN/checkpoints/best` or `latest`."""
    refuse_url(where)
    path = Path(where).expanduser()
    if os.path.isfile(path / index.RECORD):
        return Checkpoint.open(path)
    if path.suffix == ".onnx":
        raise UsageError(
            f"{path} is a model, which cannot be trained. Give its run, or RUN/checkpoints/STEP."
        )
    run, which = (path.parent.parent, path.name) if path.parent.name == "checkpoints" else (path, "latest")
    if is_run(path):
        run, which = path, "latest"
    return Checkpoint.open(RunDirectory.open(run).checkpoint(which).path)
