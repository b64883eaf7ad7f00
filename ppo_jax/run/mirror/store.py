"""Reads and writes the files of a mirror. It is the only module that uses fsspec.

A mirror holds what its manifest lists. The manifest is written last, in one piece, and the checkpoints and
log parts that it lists are named after their contents. So an upload that is cut short changes nothing.
"""

import contextlib
import functools
import hashlib
import json
import posixpath
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ppo_jax.errors import UsageError
from ppo_jax.run.mirror.manifest import DRAFT, Manifest
from ppo_jax.run.mirror.url import EXTRAS, check_url
from ppo_jax.run.record import Unreadable

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

MANIFEST = "mirror.json"
OWNER = "owner.json"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Store:
    """The place that a mirror's URL names. Names are relative to it, with forward slashes.

    Its methods raise whatever the file system raises, which is not always an `OSError`.
    """

    def __init__(self, url: str) -> None:
        check_url(url)
        self.url = url

    @functools.cached_property
    def _connection(self) -> tuple["AbstractFileSystem", str]:
        """The file system and the mirror's path in it. Some, such as SFTP's, connect as they are made."""
        import fsspec

        try:
            options = _ssh_options(self.url)
            file_system, root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True, **options)
        except ImportError as error:
            extra = EXTRAS.get(self.url.partition(":")[0])
            hint = f"Run: pip install 'ppo-jax[{extra}]'" if extra else str(error)
            raise UsageError(f"{self.url} needs a package that is not installed. {hint}") from None
        except ValueError as error:
            raise UsageError(
                f"{self.url} cannot be a mirror: {error}. Give an s3://, gs:// or fsspec URL."
            ) from None
        file_system.dircache.use_listings_cache = False  # as an argument, some would pass it to their client
        return file_system, root.rstrip("/")

    @property
    def _files(self) -> "AbstractFileSystem":
        return self._connection[0]

    def disconnect(self) -> None:
        """Has the next call connect anew. A connection over SSH does not outlive an outage."""
        vars(self).pop("_connection", None)

    def names(self) -> set[str]:
        """Lists all files."""
        file_system, root = self._connection
        return {posixpath.relpath(path, root) for path in file_system.find(root)}

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self._path(name))

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Uploads files, side by side where the file system can."""
        by_path = {self._path(name): data for name, data in contents.items()}
        if not self._files.async_impl:  # an object store has no folders, and would make a mistyped bucket
            for folder in set(map(posixpath.dirname, by_path)):
                self._files.makedirs(folder, exist_ok=True)
        elif "s3" in self._files.protocol:
            self._files.s3.meta.events.register("before-send.s3", _send_body_at_once, unique_id=__name__)
        self._files.pipe(by_path)

    def publish(self, name: str, data: bytes) -> None:
        """Replaces a file, so that a reader gets the old one or the new one."""
        if self._files.async_impl:  # an object appears whole or not at all
            return self.write({name: data})
        self.write({(draft := posixpath.join(posixpath.dirname(name), f".{uuid.uuid4().hex}{DRAFT}")): data})
        self._files.mv(self._path(draft), self._path(name))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._files.rm_file(self._path(name))
            with contextlib.suppress(OSError):  # at the first folder that is not empty
                while not self._files.async_impl and (name := posixpath.dirname(name)):
                    self._files.rmdir(self._path(name))

    def manifest(self) -> Manifest | None:
        """Returns the manifest, or None if nothing is mirrored here yet."""
        try:
            return Manifest.read(self.read(MANIFEST), f"{self.url}/{MANIFEST}")
        except FileNotFoundError:
            return None
        except Unreadable as error:
            raise UsageError(f"{error} Give another checkpoint.mirror.") from None

    def commit(self, manifest: Manifest) -> None:
        self.publish(MANIFEST, manifest.text().encode())

    def owner(self) -> str | None:
        """Returns the `start_id` of the trainer that claimed the mirror last."""
        try:
            return json.loads(self.read(OWNER))["start_id"]
        except (FileNotFoundError, ValueError, TypeError, KeyError):  # it may be another program's file
            return None

    def claim(self, start_id: str) -> None:
        self.publish(OWNER, json.dumps({"start_id": start_id}).encode())

    def check_vacant(self) -> None:
        """Raises UsageError if a place without a manifest holds files that no trainer has put there."""
        names = {name for name in self.names() if name != "." and not name.endswith(DRAFT)}
        if names and not (OWNER in names and self.owner()):
            raise UsageError(
                f"{self.url} is not empty (it holds {min(names)}) and is not a mirror, so it was left alone. "
                "Give checkpoint.mirror a place of its own."
            )

    def check_writable(self) -> None:
        self.write({(draft := f".{uuid.uuid4().hex}{DRAFT}"): b"{}"})
        self.delete([draft])

    def _path(self, name: str) -> str:
        return f"{self._connection[1]}/{name}"


def _ssh_options(url: str) -> dict[str, dict[str, object]]:
    """Returns, by protocol, the options that check a server's key, unless the user has configured that."""
    from fsspec.config import conf

    protocols = re.findall(r"(?:^|::)(sftp|ssh)://", url)
    if not protocols or any("host_key_policy" in conf.get(name, {}) for name in ("sftp", "ssh")):
        return {}
    from ppo_jax.run.mirror.known_hosts import KnownHosts

    return {name: {"host_key_policy": KnownHosts()} for name in protocols}


def _send_body_at_once(request: Any, **_: Any) -> None:
    """Drops `Expect: 100-continue` from an S3 request. No timeout covers the wait for the answer to that."""
    request.headers.pop("Expect", None)


def checkpoint_folder(step: int, checksums: bytes) -> str:
    """Returns a checkpoint's folder in the mirror, which differs for another one of the same step."""
    return f"checkpoints/{step}-{sha256(checksums)[:8]}"


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200].rstrip('.')}"
