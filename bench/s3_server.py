"""This module runs a real S3 server on loopback, for the tests and for `bench.kill`: rclone's `serve s3`."""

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


class S3Server:
    """An S3Server keeps one bucket in `folder`. It can be stopped, and started again at the same address.

    Attributes:
        environment: The variables that lead a client to it, and keep the client from looking anywhere else.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        self.start()

    def start(self) -> None:
        options = [
            "--addr",
            f"127.0.0.1:{self._port}",
            "--auth-key",
            f"{KEY},{SECRET}",
            "--config",
            os.devnull,
        ]
        self._process = subprocess.Popen(
            ["rclone", "serve", "s3", *options, self.folder], stderr=subprocess.DEVNULL
        )
        while self._process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"rclone ended with status {self._process.returncode}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
