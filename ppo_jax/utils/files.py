"""Writing files so that a kill or a power cut leaves the old one or the new one, never a part."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppo_jax.errors import TrainingError

PARTIAL = ".partial"  # the suffix of whatever is being written or deleted


@contextlib.contextmanager
def writing_the_run() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"Writing the run failed: {error}") from error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")


def sync(path: Path) -> None:
    """Puts a file, or the names in a directory, on the disk. Windows cannot open a directory."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Gives a place to make a file or a directory, which becomes `path` if the block ends well."""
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
    with publishing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def copy(source: Path, path: Path) -> None:
    with publishing(path) as draft:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)


def remove(path: Path) -> None:
    """Deletes a directory, which keeps its name only while it is whole."""
    _delete(path.rename(draft_of(path)))


def sweep(folder: Path) -> None:
    """Deletes what a killed process left unfinished."""
    for leftover in folder.glob(f".*{PARTIAL}*"):
        _delete(leftover)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
