"""Digests data files and a game's build."""

import contextlib
import glob
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ppo_jax.utils import cache, interrupts
from ppo_jax.utils.process import usable_cores

MAX_BYTES = 2**31  # of a larger file, only the size and evenly spaced samples count
MAX_FILES = 200  # more are stored by the folder

_CHUNK_BYTES, _MAX_THREADS = 2**23, 8
_SAMPLES, _SAMPLE_BYTES = 1024, 2**14
_REMEMBERED_FROM = 2**20  # bytes
_SETTLED_SECONDS = 2  # within which a file may change again and keep its times

# What the engines put into a build or a project. A game may write other files beside them.
_BUILT = {"", ".assets", ".resS", ".resource", ".unity3d", ".pck", ".dll", ".so", ".dylib", ".exe", ".x86_64"}
_IN_A_PROJECT = {".godot", ".gd", ".cs", ".tscn", ".scn", ".tres", ".res", ".glb", ".gltf", ".obj", ".fbx"}


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def remembered(key: str, compute: Callable[[], str]) -> str:
    """Returns what `compute` gives, from the cache if an earlier start has had the same `key`."""
    if not (folder := cache.folder("digests")):
        return compute()
    entry = folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
    with contextlib.suppress(OSError):
        checksum, _, stored = entry.read_bytes().partition(b" ")
        if checksum.decode(errors="replace") == digest_of(stored):
            return stored.decode()
    result = compute()
    with contextlib.suppress(OSError):
        entry.write_text(f"{digest_of(result.encode())} {result}", encoding="utf-8")
    return result


def file_digest(path: Path) -> str:
    """Returns the digest of a file's bytes. A large one is read again only once it has been touched."""
    status = path.stat()
    if status.st_size < _REMEMBERED_FROM:
        return digest_of(path.read_bytes())
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _large_digest(path, status.st_size)
    version = f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return remembered(version, lambda: _large_digest(path, status.st_size))


def is_read_whole(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size <= MAX_BYTES


def _large_digest(path: Path, size: int) -> str:
    length, starts = _CHUNK_BYTES, list(range(0, size, _CHUNK_BYTES))
    if size > MAX_BYTES:
        length = _SAMPLE_BYTES
        starts = [index * (size - length) // (_SAMPLES - 1) for index in range(_SAMPLES)]

    def digest_from(start: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(length)).digest()

    digests = [str(size).encode()]
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        for digest in pool.map(digest_from, starts):
            interrupts.check()
            digests.append(digest)
    finally:
        pool.shutdown(cancel_futures=True)
    return digest_of(b"".join(digests))


def digests_of(paths: Iterable[Path], digest: Callable[[Path], str] = file_digest) -> dict[Path, str]:
    """Returns the digest of each path that is a file which can be read."""
    digests = {}
    for path in sorted(paths):
        interrupts.check()
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                digests[path] = digest(path)
    return digests


def by_folder(digests: Mapping[Path, str]) -> dict[Path, str]:
    """Returns at most `MAX_FILES` digests. Where there are more, the deepest share that of their folder."""
    while len(digests) > MAX_FILES:
        deepest, groups = max(len(path.parts) for path in digests), defaultdict(list)
        for path, digest in digests.items():
            groups[path.parent if len(path.parts) == deepest else path].append(digest)
        digests = {
            path: digests.get(path) or digest_of("".join(sorted(group)).encode())
            for path, group in groups.items()
        }
    return dict(digests)


def build_files(game: Path) -> list[Path]:
    """Returns the files of a Unity or Godot build, or of a Godot project. Builds share their executable."""
    game = game.parent if game.name == "project.godot" else game
    if (game / "project.godot").exists():
        return [path for path in _files_in(game) if path.suffix in _IN_A_PROJECT]
    if game.parent.match("*.app/Contents/MacOS"):
        game = game.parents[2]
    stem = glob.escape(game.stem)
    patterns = f"{stem}.*", f"{stem}_Data", "GameAssembly.*", "data_*_linuxbsd_*", "data_*_windows_*"
    parts = [game] if game.is_dir() else [part for pattern in patterns for part in game.parent.glob(pattern)]
    files = [file for part in parts for file in (_files_in(part) if part.is_dir() else [part])]
    return [game, *(file for file in files if file.suffix in _BUILT or "StreamingAssets" in file.parts)]


def _files_in(folder: Path) -> list[Path]:
    """Lists the files at any depth, apart from hidden ones."""
    return [folder / name for name in glob.glob("**", root_dir=folder, recursive=True)]
