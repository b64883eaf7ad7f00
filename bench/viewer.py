"""How soon the viewer plays a new model, and what it costs.

    python -m bench.viewer [--seconds 20]

A client asks for pictures 30 times a second, as the page does. The browser's own work is not counted.
"""

import argparse
import contextlib
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from bench import common
from ppo_jax.run.index import step_folders
from ppo_jax.run.logs import METRICS, read_rows

TARGET_SECONDS = 2.0


@contextlib.contextmanager
def running(module: str, *words: object) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", f"ppo_jax.{module}", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()


def address_of(viewer: subprocess.Popen[str]) -> str:
    assert viewer.stdout
    return viewer.stdout.readline().split()[-1]


def observe(run: Path, viewer: psutil.Process, address: str | None, seconds: float) -> dict[str, Any]:
    """With no address nobody watches, and the viewer rests."""
    committed: dict[int, float] = {}
    playing: dict[int, float] = {}
    old = {int(path.name) for path in step_folders(run / "checkpoints")}
    first, began, used = read_rows(run / METRICS)[-1], time.monotonic(), sum(viewer.cpu_times()[:2])
    connection = address and http.client.HTTPConnection(address.split("/")[2])
    while (now := time.monotonic()) < began + seconds:
        if connection:
            for path in step_folders(run / "checkpoints"):
                committed.setdefault(int(path.name), now)
            connection.request("GET", "/api/state?scenes")
            playing.setdefault(json.load(connection.getresponse())["step"], time.monotonic())
        time.sleep(max(now + 1 / 30 - time.monotonic(), 0))
    last = read_rows(run / METRICS)[-1]
    return {
        "speed": (last["step"] - first["step"]) / (last["elapsed_seconds"] - first["elapsed_seconds"]),
        "cores": (sum(viewer.cpu_times()[:2]) - used) / seconds,
        "delays": [
            playing[step] - at for step, at in committed.items() if step in playing and step not in old
        ],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each of the four stretches")
    seconds = parser.parse_args().seconds
    settings = ["cartpole", "total_steps=1e11", "logging.every_iterations=5", "checkpoint.every_seconds=3"]
    watched, unwatched = [], []
    with tempfile.TemporaryDirectory() as folder, running("train", *settings, "--run-dir", folder):
        run = Path(folder)
        while not (run / "exports/agent/latest.onnx").exists():
            time.sleep(0.1)
        with running("watch", run, "--port", 0) as process:
            address, viewer = address_of(process), psutil.Process(process.pid)
            for _ in range(2):
                observe(run, viewer, address, 3)
                watched.append(observe(run, viewer, address, seconds))
                time.sleep(5.5)  # it plays on for five seconds after the last request
                unwatched.append(observe(run, viewer, None, seconds))
    delays = [delay for stretch in watched for delay in stretch["delays"]]
    rows = []
    for name, stretches in {"page open": watched, "page closed": unwatched}.items():
        cores, speed = (statistics.mean(stretch[key] for stretch in stretches) for key in ("cores", "speed"))
        rows.append([name, f"{cores:.0%} of a core", f"{speed:,.0f}"])
    print(common.table(["", "the viewer's processor time", "the trainer's steps/s"], rows))
    print(
        f"From a commit to its model playing, {len(delays)} times: {statistics.median(delays):.2f} s", end=""
    )
    print(f" in the median, and {max(delays):.2f} s at most.")
    return 1 if max(delays) > TARGET_SECONDS else 0


if __name__ == "__main__":
    sys.exit(main())
