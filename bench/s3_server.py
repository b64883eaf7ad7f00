"""Runs rclone as a real S3 or SFTP server on loopback, for the tests and for `bench.kill`."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

BUCKET, KEY, SECRET = "runs", "test-key", "test-secret-4f1c9a"


def is_available() -> bool:
    """Returns whether an rclone from 1.65 is installed. Older ones cannot serve S3."""
    if not shutil.which("rclone"):
        return False
    return (
        "serve s3"
        in subprocess.run(["rclone", "serve", "s3", "--help"], capture_output=True, text=True).stdout
    )


class _Server:
    """Serves `folder`. It can be stopped, and started again at the same address."""

    def __init__(self, folder: Path, protocol: str, *options: str) -> None:
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        address = f"127.0.0.1:{self.port}"
        self._command = ["rclone", "serve", protocol, "--addr", address, "--config", os.devnull, *options]
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen([*self._command, self.folder], stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"rclone ended with status {self._process.returncode}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class S3Server(_Server):
    """Keeps one bucket in `folder`.

    Attributes:
        environment: The variables that lead a client to it, and keep the client from looking anywhere else.
    """

    def __init__(self, folder: Path) -> None:
        (folder / BUCKET).mkdir(parents=True)
        super().__init__(folder, "s3", "--auth-key", f"{KEY},{SECRET}")
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }


class SftpServer(_Server):
    """Serves `folder` at `url`, to a client with the password `SECRET`. Its host keys lie beside it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        login = ["--user", KEY, "--pass", SECRET, "--authorized-keys", ""]
        super().__init__(folder, "sftp", *login, "--cache-dir", f"{folder}-keys")
        self.url = f"sftp://{KEY}@127.0.0.1:{self.port}"

    def known_hosts(self) -> str:
        """Returns its lines for a client's file of that name."""
        keys = Path(f"{self.folder}-keys").rglob("*.pub")
        return "".join(f"[127.0.0.1]:{self.port} {key.read_text().strip()}\n" for key in keys)
