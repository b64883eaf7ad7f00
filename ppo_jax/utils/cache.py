"""Keeps on disk what one start has worked out, for the next start.

An entry's name is a hash of all that decides its content, so an entry is never out of date: any change leads
to another name. A cache that is damaged or cannot be written costs only time.
"""

import contextlib
import functools
import hashlib
import os
import platform
import sys
import time
from pathlib import Path

import jax
import psutil
from numpy._core._multiarray_umath import __cpu_features__

from ppo_jax.utils.files import draft_of

MAX_BYTES = 256 * 2**20
MAX_ENTRIES = 2000

_PACKAGE = Path(__file__).parents[1]
_VARIABLES = ("XLA_", "JAX_", "FLAX_", "LIBTPU_", "NVIDIA_TF32_", "NPROC")  # prefixes of those that count
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder(name: str) -> Path | None:
    """Returns a folder of ppo_jax's cache, or None if it cannot be made, which only slows a start."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ppo_jax", name)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return path


class Entry:
    """The place of one result in the cache.

    Its name covers ppo_jax's source, the installed packages, jax's settings, XLA's flags and the devices.

    Args:
        kind: What the result is, for the file's name.
        inputs: All else that decides the result. The `repr` of each must show its whole content.
    """

    def __init__(self, kind: str, *inputs: object) -> None:
        self._name = f"{kind}-{hashlib.sha256(repr((_conditions(), inputs)).encode()).hexdigest()[:32]}"
        self._folder = folder("start") if _source() else None

    def read(self) -> bytes | None:
        """Returns what was written, or None if it is missing or damaged."""
        if not self._folder:
            return None
        path = self._folder / self._name
        try:
            with path.open("rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # `trim` goes by the last use
        return data if checksum == self._checksum(data) else None

    def write(self, data: bytes = b"") -> None:
        """Stores `data` if it can. The checksum catches what a power cut leaves, so nothing is flushed."""
        if not self._folder:
            return
        draft = draft_of(self._folder / self._name)
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(self._checksum(data) + data)
                draft.replace(self._folder / self._name)
            finally:
                draft.unlink(missing_ok=True)
        trim(self._folder)

    def _checksum(self, data: bytes) -> bytes:
        digest = hashlib.sha256(self._name.encode())
        digest.update(data)
        return digest.digest()


def trim(path: Path) -> None:
    """Deletes a folder's oldest files, until `MAX_ENTRIES` and `MAX_BYTES` hold the rest."""
    with contextlib.suppress(OSError):  # another job may be trimming too
        newest_first = sorted(os.scandir(path), key=lambda file: -file.stat().st_mtime)
        total = 0
        for count, file in enumerate(newest_first, 1):
            total += file.stat().st_size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                os.unlink(file)


def _conditions() -> tuple[object, ...]:
    """Returns what every entry depends on. Nodes of several kinds may share one cache."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        _source(),
        _packages(),
        (sys.version, jax.__version__, platform.machine(), __cpu_features__, cores),
        [(device.id, device.device_kind, device.client.platform_version) for device in jax.devices()],
        sorted(jax.config.values.items()),
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)),
    )


@functools.cache
def _source() -> str | None:
    """Returns a hash of ppo_jax's source, or None if this process may have imported another version of it."""
    started, digest = psutil.Process().create_time(), hashlib.sha256()
    try:
        for path in sorted(_PACKAGE.rglob("*.py")):
            digest.update(f"{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
            if started < path.stat().st_mtime <= time.time():
                return None
    except OSError:
        return None
    return digest.hexdigest()


@functools.cache
def _packages() -> list[list[str]]:
    """Returns the name and version of every installed package, in the order in which imports find them."""
    found = (sorted(path.name for path in Path(place).glob("*.*-info")) for place in sys.path)
    return [names for names in found if names]
