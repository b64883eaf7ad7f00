"""Keeps on disk what one start has worked out, for the next start.

An entry's name is a hash of all that decides its content, so an entry is never out of date: any change leads
to another name. A cache that is damaged or cannot be written costs only time.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import sys
import time
from pathlib import Path

import jax
import psutil
from archspec.cpu.detect import detected_info

from ppo_jax.utils.files import draft_of
from ppo_jax.utils.imports import is_installed
from ppo_jax.utils.process import usable_cores

MAX_BYTES = 2**30  # in each folder
MAX_ENTRIES = 1000

_PACKAGE = Path(__file__).parents[1]
_VARIABLES = ("XLA_", "JAX_", "FLAX_", "LIBTPU_", "NVIDIA_TF32_", "NPROC", "PPO_JAX_")  # prefixes
_IRRELEVANT = re.compile("compilation_cache|persistent_cache|log_compiles", re.IGNORECASE)  # to a result
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder(name: str) -> Path | None:
    """Returns a folder of ppo_jax's cache, or None if it cannot be made, which only slows a start."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ppo_jax", name)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    _trim(path)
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
        self._folder = folder("start") if _source() and _has_released_libraries() else None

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
            os.utime(path)  # `_trim` goes by the last use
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

    def _checksum(self, data: bytes) -> bytes:
        digest = hashlib.sha256(self._name.encode())
        digest.update(data)
        return digest.digest()


@functools.cache
def _trim(path: Path) -> None:
    """Deletes the files that were used longest ago, until the rest are within the limits. Once a process."""
    with contextlib.suppress(OSError):  # another job may be trimming too
        files = [(file, file.stat()) for file in path.rglob("*") if file.is_file()]
        files.sort(key=lambda pair: max(pair[1].st_atime, pair[1].st_mtime), reverse=True)
        total = 0
        for count, (file, status) in enumerate(files, 1):
            total += status.st_size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                file.unlink()


def _conditions() -> tuple[object, ...]:
    """Returns what every entry depends on. Nodes of several kinds may share one cache."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    settings = jax.config.values | variables
    return (
        _source(),
        _packages(),
        (sys.version, jax.__version__, platform.machine(), _cpu(), usable_cores()),
        [(device.id, device.device_kind, device.client.platform_version) for device in jax.devices()],
        sorted(item for item in settings.items() if not _IRRELEVANT.search(item[0])),
    )


@functools.cache
def _cpu() -> tuple[str, list[str]]:
    """Returns every feature of the CPU, since XLA uses more of them than archspec's `host()` tells apart."""
    cpu = detected_info()
    return cpu.name, sorted(cpu.features)  # Apple's chips have only a name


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


def _has_released_libraries() -> bool:
    """Returns False if a library that is traced comes from a checkout, where an edit leaves its version."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("jax", "flax", "optax"))
    return all(is_installed(Path(file)) for file in files if file)


@functools.cache
def _packages() -> list[list[str]]:
    """Returns the name and version of every installed package, in the order in which imports find them."""
    found = (sorted(path.name for path in Path(place).glob("*.*-info")) for place in sys.path)
    return [names for names in found if names]
