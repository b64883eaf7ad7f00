"""Checks an SFTP server's key, as `ssh` does. By itself fsspec would trust any server."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import paramiko

from ppo_jax.errors import TrainingError

FILES = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")


class KnownHosts(paramiko.MissingHostKeyPolicy):
    """Refuses a server before the login, unless one of `FILES` has its key.

    fsspec gives its client no keys, so that asks this policy about every server. The files are read here,
    since paramiko's reader fails at a line with a marker, such as `@cert-authority`.
    """

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        known, lines = paramiko.HostKeys(), [words for words in _lines() if key.get_base64() in words]
        for hosts in (words[0] for words in lines):
            for host in hosts.split(","):
                known.add(host, key.get_name(), key)
        if not known.check(hostname, key) or any(words[0] == "@revoked" for words in lines):
            client.close()
            raise TrainingError(
                f"{FILES[-1]} does not allow the {key.get_name()} key that {hostname} has shown. If you "
                "trust that server, add its keys from ssh-keyscan."
            )


def _lines() -> Iterator[list[str]]:
    for file in FILES:
        with contextlib.suppress(OSError):
            yield from map(str.split, Path(file).expanduser().read_text(errors="replace").splitlines())
