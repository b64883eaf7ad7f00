"""Memory, open files, threads and disk use over many checkpoints of one run.

python -m bench.endurance [--checkpoints 1000]
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

import ppo_jax as pj
from bench import common

# How far the last tenth of the run may lie above its second tenth. A leak of one a checkpoint is far past it.
ALLOWED = {"memory, MiB": 20, "open files": 4, "threads": 4, "disk without logs, KiB": 200}


class Gauge(pj.Callback):
    def __init__(self, run: Path, count: int) -> None:
        self._run, self._count = run, count
        self.readings: list[tuple[float, ...]] = []

    def on_checkpoint(self, step: int, path: Path) -> Any:
        process, disk = psutil.Process(), 0
        with contextlib.suppress(FileNotFoundError):  # pruning goes on meanwhile
            for folder in ("checkpoints", "exports"):
                for file in (self._run / folder).rglob("*"):
                    disk += file.stat().st_size
        memory = process.memory_info().rss / 2**20
        self.readings.append((memory, process.num_fds(), process.num_threads(), disk / 2**10))
        return pj.STOP if len(self.readings) >= self._count else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoints", type=int, default=1000)
    count = parser.parse_args().checkpoints
    overrides = [
        "total_steps=1e10",
        "ppo.rollout_steps=64",
        "checkpoint.every_steps=3e4",
        "eval.every_steps=1e6",
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        gauge = Gauge(Path(folder), count)
        pj.Trainer(None, pj.load_config("cartpole", overrides), folder, callbacks=[gauge]).run()
    tenth, rows, grew = count // 10, [], []
    for (name, allowed), values in zip(ALLOWED.items(), zip(*gauge.readings, strict=True), strict=True):
        early, late = statistics.median(values[tenth : 2 * tenth]), statistics.median(values[-tenth:])
        rows.append([name, f"{early:,.0f}", f"{late:,.0f}"])
        grew += [name] * (late > early + allowed)
    print(common.table(["", f"checkpoints {tenth} to {2 * tenth}", f"{count - tenth} to {count}"], rows))
    for name in grew:
        print(f"GREW: {name}")
    return 1 if grew else 0


if __name__ == "__main__":
    sys.exit(main())
