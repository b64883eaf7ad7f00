"""Writes files atomically: a kill or a power cut leaves the old file or the new one."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ppo_jax.errors import TrainingError

PARTIAL = ".partial"  # the suffix of whatever is being written or deleted


@contextlib.contextmanager
def writing_the_run() -> Iterator[None]:
    """Turns an OSError in the block, such as a full disk, into a TrainingError."""
    try:
        yield
    except OSError as error:
        raise TrainingError(f"Writing the run failed: {error}") from error


def draft_of(path: Path) -> Path:
    """Returns a new hidden name beside `path`, for a file that is not complete yet."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")


def sync(path: Path) -> None:
    """Flushes a file, or the names in a directory, to the disk. Windows cannot do this for a directory."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a directory, which becomes `path` unless the block raises."""
    draft = draft_of(path)
    try:
        yield draft
        for part in (*draft.rglob("*"), draft):
            sync(part)
        draft.replace(path)
        sync(path.parent)
    finally:
        _delete(draft)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with publishing(path) as draft:
        draft.write_bytes(text.encode())


def write_all(file: io.FileIO, data: bytes) -> None:
    """Writes all of `data` to an unbuffered file. On a full disk one write is short, and the next raises."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def copy(source: Path, path: Path) -> None:
    """Copies a file or a directory to `path` atomically."""
    with publishing(path) as draft:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)


def remove(path: Path) -> None:
    """Deletes a directory. It is renamed first, so that a half-deleted one never has its name."""
    _delete(path.rename(draft_of(path)))


def remove_partial_files(folder: Path) -> None:
    """Deletes the temporary files that a killed process left in `folder`."""
    for leftover in folder.glob(f".*{PARTIAL}*"):
        _delete(leftover)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
