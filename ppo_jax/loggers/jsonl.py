"""This module writes a run's logs, metrics.jsonl and eval.jsonl. `run.logs` reads them."""

import contextlib
import io
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.run.logs import EVALUATIONS, METRICS, Row, read_lines
from ppo_jax.utils import files
from ppo_jax.utils.console import warn
from ppo_jax.utils.json import json_safe


class RunLogs:
    """RunLogs appends rows to a run's two logs, and to TensorBoard if that is enabled.

    Opening it drops all rows after `step`, the step of the checkpoint that the run continues from. Rows are
    appended on the training thread. Only `sync` may be called from another.
    """

    def __init__(self, run_dir: Path, config: Config, step: int) -> None:
        self._close_lock = threading.Lock()  # keeps `close` from taking a descriptor away under `sync`
        with contextlib.ExitStack() as opened:
            self._metrics = opened.enter_context(io.FileIO(run_dir / METRICS, "a+"))
            self._evaluations = opened.enter_context(io.FileIO(run_dir / EVALUATIONS, "a+"))
            metrics = _truncate_after(step, self._metrics)
            evaluations = _truncate_after(step, self._evaluations)
            self.sync()
            files.sync(run_dir)
            self._tensorboard = None
            if config.logging.tensorboard:
                # tensorboardX takes half a second to import, which a run without it need not pay.
                from ppo_jax.loggers.tensorboard import TensorBoardWriter

                self._tensorboard = TensorBoardWriter(run_dir / "tensorboard", config, metrics, evaluations)
                opened.callback(self._tensorboard.close)
            self._opened = opened.pop_all()

    def metrics(self, row: Mapping[str, Any]) -> None:
        """Appends a row to metrics.jsonl."""
        row = _append_row(self._metrics, row)
        if self._tensorboard:
            self._tensorboard.metrics(row)

    def evaluation(self, row: Mapping[str, Any]) -> None:
        """Appends a row to eval.jsonl."""
        row = _append_row(self._evaluations, row)
        if self._tensorboard:
            self._tensorboard.evaluation(row)

    def sync(self) -> None:
        """Puts every row so far on the disk. TensorBoard needs no sync: opening rebuilds it from these."""
        with self._close_lock:
            for file in (self._metrics, self._evaluations):
                if not file.closed:
                    os.fsync(file.fileno())

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with self._close_lock:
                self._opened.close()


def _append_row(file: io.FileIO, row: Mapping[str, Any]) -> Row:
    row = json_safe(row)
    files.write_all(file, json.dumps(row, allow_nan=False).encode() + b"\n")
    return row


def _truncate_after(step: int, file: io.FileIO) -> list[Row]:
    """Drops the rows after `step` and returns the rest. Truncating is atomic, and needs no free space."""
    path = Path(file.name)
    kept: list[Row] = []
    size = lines_kept = 0
    for number, (row, end) in enumerate(read_lines(path), start=1):
        if row is not None and row["step"] <= step:
            kept.append(row)
            size, lines_kept = end, number
    if bad_lines := lines_kept - len(kept):
        warn(f"{path} has {bad_lines} lines that are damaged or out of order. Curves may have gaps.")
    file.truncate(size)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":
            files.write_all(file, b"\n")
    return kept
