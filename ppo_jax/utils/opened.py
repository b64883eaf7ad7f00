"""Sees which files this process opens, through Python's audit hook. It does not see what C code opens."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Access = Literal["read", "imported", "written"]
Listener = Callable[[Path, Access], None]

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_listeners: list[Listener] = []


@dataclass
class OpenedFiles:
    """The files that were opened in a block, by any thread. One that has changed since is `written` too."""

    read: set[Path] = field(default_factory=set)
    imported: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)


@contextlib.contextmanager
def watching(files: OpenedFiles) -> Iterator[None]:
    """Adds the files that are opened in the block to `files`."""
    versions: dict[Path, int | None] = {}

    def note(path: Path, access: Access) -> None:
        getattr(files, access).add(path)
        if access == "read" and path not in versions:
            versions[path] = _version(path)

    try:
        with listening(note):
            yield
    finally:
        files.written |= {path for path, version in list(versions.items()) if _version(path) != version}


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` in the block before any file is opened."""
    listen(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def listen(listener: Listener) -> None:
    """Calls `listener` from now on before any file is opened."""
    _install_hook()
    _listeners.append(listener)


def _version(path: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return path.stat().st_mtime_ns
    return None


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" and event != "os.rename":
        return
    access: Access = "written"
    path = arguments[0] if event == "open" else arguments[1]
    if not _listeners or not isinstance(path, str | bytes | os.PathLike):
        return
    if event == "open" and not arguments[2] & _WRITES:
        opener = sys._getframe().f_back
        module = str(opener and opener.f_globals.get("__name__"))
        if module == "tokenize":  # source lines for a traceback or a warning
            return
        access = "imported" if "importlib._bootstrap" in module else "read"
    with contextlib.suppress(OSError):  # the working directory is gone
        for listener in list(_listeners):
            listener(Path(os.path.abspath(os.fsdecode(path))), access)
