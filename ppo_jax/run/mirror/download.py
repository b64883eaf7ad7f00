"""Copies a run from its mirror, for a trainer to continue or for a command to read."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.run import history, index
from ppo_jax.run.directory import PathLike, RunDirectory, is_url
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import EVALUATIONS, METRICS, rows_backwards
from ppo_jax.run.mirror.manifest import Manifest, MirroredCheckpoint
from ppo_jax.run.mirror.store import MANIFEST, Store, checkpoint_folder, describe_failure, sha256
from ppo_jax.run.sent_steps import SentSteps
from ppo_jax.utils import files
from ppo_jax.utils.console import warn

_ATTEMPTS = 3  # a live trainer may delete what the manifest listed a moment ago


@contextlib.contextmanager
def reaching(store: Store) -> Iterator[None]:
    """Turns a failure of the mirror's file system into an error of ours."""
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        kind = UsageError if isinstance(error, FileNotFoundError | PermissionError) else TrainingError
        raise kind(
            f"The mirror {store.url} cannot be used ({describe_failure(error)}). Check that its bucket "
            f"exists, the credentials and the network, and try again."
        ) from None


def download(store: Store, manifest: Manifest, path: Path, whole_logs: bool = True) -> Manifest:
    """Makes the directory at `path` hold the mirror's run, and returns the manifest that it then followed.

    It can be cut short at any point: the newest checkpoint comes last, so that a rerun downloads the rest.
    """
    for attempt in range(1, _ATTEMPTS + 1):
        problems = _download(store, manifest, path, whole_logs)
        current = store.manifest() if problems else None
        if not current or current == manifest or attempt == _ATTEMPTS:
            break
        manifest = current
    if manifest.newest_step and not RunDirectory.open(path).checkpoints(verify=True):
        raise UsageError(
            f"No checkpoint in the mirror {store.url} is intact, and it was left as it is. Restore it from a "
            "backup, or start again with another checkpoint.mirror."
        )
    for problem in problems:
        warn(f"In the mirror {store.url}, {problem} is damaged or missing, and was left out.")
    return manifest


def _download(store: Store, manifest: Manifest, path: Path, whole_logs: bool) -> list[str]:
    """Returns the names of what could not be had."""
    run, problems = RunDirectory.write(path, manifest.run), []
    for log in (METRICS, EVALUATIONS):
        with files.publishing(path / log) as draft, draft.open("wb") as file:
            for part in manifest.logs[log][0 if whole_logs else -2 :]:
                if (data := _read(store, part, part.rpartition("-")[2])) is None:
                    problems.append(part)
                file.write(b"\n" if data is None else data)
    _note_sent_steps(manifest, path)
    for name, digest in manifest.models.items():  # no rerun could make these again
        is_history = re.fullmatch(rf"exports/[\w-]+/{history.FOLDER}/step-\d+\.onnx", name)
        if is_history and not _download_model(store, name, digest, path):
            problems.append(name)
    run.checkpoint_folder.mkdir(exist_ok=True)
    for entry in manifest.checkpoints:
        try:
            _download_checkpoint(store, entry, run.checkpoint_folder / str(entry.step))
        except (FileNotFoundError, index.Damaged):
            problems.append(entry.folder)
    steps = {checkpoint.step for checkpoint in run.checkpoints()}
    for name, digest in manifest.models.items():
        # A rerun makes the aliases again, and any model that is missing.
        step = re.fullmatch(r"exports/.+/step-(\d+)\.onnx", name)
        if step and int(step[1]) in steps:
            _download_model(store, name, digest, path)
    return problems


def _note_sent_steps(manifest: Manifest, path: Path) -> None:
    """Keeps W&B from being sent what it has from other machines."""
    if settings := manifest.run.config().logging.wandb:
        # An earlier release did not note that in the mirror. It sent each row as it logged it.
        logged = {
            log: next(rows_backwards(path / log), {"step": -1})["step"] for log in (METRICS, EVALUATIONS)
        }
        SentSteps(path, settings, manifest.run.run_id).add(logged if manifest.sent is None else manifest.sent)


def _download_model(store: Store, name: str, digest: str, run: Path) -> bool:
    """Returns whether the model could be had."""
    if (data := _read(store, name, digest)) is not None:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(run / name) as draft:
            draft.write_bytes(data)
    return data is not None


def _read(store: Store, name: str, digest: str) -> bytes | None:
    """Returns a file's contents if it exists and their hash starts with `digest`."""
    with contextlib.suppress(FileNotFoundError):
        return data if sha256(data := store.read(name)).startswith(digest) else None
    return None


def _download_checkpoint(store: Store, entry: MirroredCheckpoint, path: Path) -> None:
    with contextlib.suppress(index.Damaged):
        Checkpoint.open(path)
        if entry.folder == checkpoint_folder(entry.step, (path / index.CHECKSUMS).read_bytes()):
            return
    with files.publishing(path) as draft:
        for name in entry.files:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(store.read(f"{entry.folder}/{name}"))
        Checkpoint.open(draft)
        if path.exists():
            files.remove(path)


def is_mirror(source: PathLike) -> bool:
    """Returns whether a source is a mirror's URL or folder, and not a run or a model."""
    return is_url(source) or os.path.isfile(Path(source).expanduser() / MANIFEST)


@contextlib.contextmanager
def local_copy(source: PathLike) -> Iterator[tuple[PathLike, Manifest | None]]:
    """Yields a path as it is. For a mirror's URL it yields a temporary copy of the run, and the manifest.

    The copy has only the end of the logs.
    """
    if not is_mirror(source):
        yield source, None
        return
    store = Store(url := str(source))
    with tempfile.TemporaryDirectory() as folder:
        with reaching(store):
            if not (manifest := store.manifest()):
                inside = sorted(name for name in store.names() if name.endswith(f"/{MANIFEST}"))
                hint = (
                    f"Did you mean {url.rstrip('/')}/{inside[0].rpartition('/')[0]}?"
                    if inside
                    else "Give its checkpoint.mirror."
                )
                raise UsageError(f"{url} holds no run. {hint}")
            manifest = download(store, manifest, Path(folder), whole_logs=False)
        try:
            yield folder, manifest
        except UsageError as error:
            raise UsageError(str(error).replace(folder, url)) from None
