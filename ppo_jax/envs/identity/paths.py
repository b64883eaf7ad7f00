"""Says which files can be part of a task, and notes those that an env writes. It does not import jax."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ppo_jax.utils import imports, opened

JOURNAL = "written.txt"  # in a run's directory

_SYSTEM = ("/dev", "/etc", "/lib", "/proc", "/run", "/sys", "/usr", "/Library", "/System", "C:/Windows")

_journaled_runs: list[Path] = []


def is_data(path: Path) -> bool:
    """Returns whether a file may hold the user's data, and is not the machine's, a login or a cache."""
    here = Path.cwd()
    caches = os.environ.get("XDG_CACHE_HOME"), _compile_cache()
    for folder in filter(None, (*_SYSTEM, sys.prefix, sys.base_prefix, *caches)):
        if path.is_relative_to(folder) and not here.is_relative_to(folder):
            return False
    is_hidden = any(part.startswith(".") and part not in here.parts for part in path.parts)
    return not (is_hidden or "__pycache__" in path.parts or imports.is_installed(path))


def _compile_cache() -> str | None:
    folder = "jax" in sys.modules and sys.modules["jax"].config.jax_compilation_cache_dir
    return os.path.abspath(folder) if folder else None


def name_of(path: Path) -> str:
    """Returns a file's path from the working directory if it is below that, so that a project can move."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def marks(path: Path) -> set[str]:
    """Returns hashes that stand for a file, both in a project that has moved and from another directory."""
    return {hashlib.sha256(os.fsencode(name)).hexdigest()[:10] for name in (path, name_of(path))}


def journaled_marks(run_dir: Path) -> list[str]:
    """Returns the marks of the files that a run's env has written in training."""
    with contextlib.suppress(OSError):
        return (run_dir / JOURNAL).read_text(encoding="ascii", errors="ignore").split()
    return []


@contextlib.contextmanager
def journaling(run_dir: Path) -> Iterator[None]:
    """Notes in a run each file that this process writes in the block, as do the workers that it starts."""
    _journaled_runs.append(run_dir := Path(os.path.abspath(run_dir)))
    try:
        with opened.listening(_journal_writer(run_dir)):
            yield
    finally:
        _journaled_runs.remove(run_dir)


def journaled_runs() -> list[str]:
    """Returns what a worker passes to `join_journals`."""
    return list(map(str, _journaled_runs))


def join_journals(run_dirs: list[str]) -> None:
    for run_dir in run_dirs:
        opened.listen(_journal_writer(Path(run_dir)))


def _journal_writer(run_dir: Path) -> opened.Listener:
    noted = set(journaled_marks(run_dir))

    def note(path: Path, access: opened.Access) -> None:
        if access != "written" or path.is_relative_to(run_dir) or (new := marks(path)) <= noted:
            return
        # Until a new run has begun, its directory must stay empty.
        if is_data(path) and not path.is_dir() and (run_dir / "run.json").exists():
            with contextlib.suppress(OSError), (run_dir / JOURNAL).open("a", encoding="ascii") as journal:
                journal.write(" ".join(sorted(new)) + "\n")
                noted.update(new)

    return note
