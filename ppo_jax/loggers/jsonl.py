"""TODO."""

import contextlib
import io
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.run.logs import EVALUATIONS, METRICS, Row, _lines, strict
from ppo_jax.utils import files
from ppo_jax.utils.console import warn


def append(file: io.FileIO, data: bytes) -> None:
    """Hands all of `data` to the OS. On a full disk the first write is short, and the second raises."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


class RunLogs:
    """The logs of a run, opened to continue from the checkpoint at `step`: all later rows are dropped.

    Rows are appended on the training thread. Only `sync` may be called from another.
    """

    def __init__(self, run_dir: Path, config: Config, step: int) -> None:
        self._closing = threading.Lock()  # keeps `close` from taking a descriptor away under `sync`
        with contextlib.ExitStack() as opened:
            self._metrics = opened.enter_context(io.FileIO(run_dir / METRICS, "a+"))
            self._evaluations = opened.enter_context(io.FileIO(run_dir / EVALUATIONS, "a+"))
            metrics = _cut_after(step, self._metrics)
            evaluations = _cut_after(step, self._evaluations)
            self.sync()
            files.sync(run_dir)
            self._buffers = None
            if config.logging.tensorboard:
                # tensorboardX takes half a second to import, which readers of the logs need not pay.
                from ppo_jax.loggers.tensorboard import TensorBoardWriter

                self._buffers = TensorBoardWriter(run_dir / "tensorboard", config, metrics, evaluations)
                opened.callback(self._buffers.close)
            self._opened = opened.pop_all()

    def metrics(self, row: Mapping[str, Any]) -> None:
        row = _append_row(self._metrics, row)
        if self._buffers:
            self._buffers.metrics(row)

    def evaluation(self, row: Mapping[str, Any]) -> None:
        row = _append_row(self._evaluations, row)
        if self._buffers:
            self._buffers.evaluation(row)

    def sync(self) -> None:
        """Puts every row so far on the disk. TensorBoard needs no sync: opening rebuilds it from these."""
        with self._closing:
            for file in (self._metrics, self._evaluations):
                if not file.closed:
                    os.fsync(file.fileno())

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with self._closing:
                self._opened.close()


def _append_row(file: io.FileIO, row: Mapping[str, Any]) -> Row:
    row = strict(row)
    append(file, json.dumps(row, allow_nan=False).encode() + b"\n")
    return row


def _cut_after(step: int, file: io.FileIO) -> list[Row]:
    """Drops the rows after `step` and returns the rest. Truncating is atomic, and needs no free space."""
    path = Path(file.name)
    kept: list[Row] = []
    size = lines = 0
    for number, (row, end) in enumerate(_lines(path), start=1):
        if row is not None and row["step"] <= step:
            kept.append(row)
            size, lines = end, number
    if lines > len(kept):
        warn(f"{path} has {lines - len(kept)} lines that are damaged or out of order. Curves may have gaps.")
    file.truncate(size)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":
            append(file, b"\n")
    return kept
