"""Writes a run's logs, metrics.jsonl and eval.jsonl. `run.logs` reads them."""

import contextlib
import io
import itertools
import json
import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.run.logs import EVALUATIONS, MAX_SAMPLED_ROWS, METRICS, lines_backwards, sample_rows
from ppo_jax.utils import files
from ppo_jax.utils.console import warn
from ppo_jax.utils.json import json_safe


class RunLogs:
    """Appends rows to a run's two logs, and to TensorBoard if that is enabled.

    Opening it drops all rows after `step`, the step of the checkpoint that the run continues from. Rows are
    appended on the training thread. Only `sync` may be called from another.

    Args:
        evaluation_is_due: The evaluation of `step` is yet to be made up, so its row is dropped too.
    """

    def __init__(self, run_dir: Path, config: Config, step: int, evaluation_is_due: bool = False) -> None:
        self._close_lock = threading.Lock()  # keeps `close` from taking a descriptor away under `sync`
        with contextlib.ExitStack() as opened:
            self._files: dict[str, io.FileIO] = {}
            for log, last_step in {METRICS: step, EVALUATIONS: step - evaluation_is_due}.items():
                self._files[log] = opened.enter_context(io.FileIO(run_dir / log, "a+"))
                _truncate_after(last_step, self._files[log])
            self._sizes = {log: file.seek(0, os.SEEK_END) for log, file in self._files.items()}
            self.sync()
            files.sync(run_dir)
            self._tensorboard = None
            if config.logging.tensorboard:
                # A run without TensorBoard need not import its message types.
                from ppo_jax.loggers.tensorboard import TensorBoardWriter

                rows = {log: sample_rows(run_dir / log) for log in self._files}
                self._tensorboard = TensorBoardWriter(run_dir / "tensorboard", config, rows)
                opened.callback(self._tensorboard.close)
            self._opened = opened.pop_all()

    def metrics(self, row: Mapping[str, Any]) -> None:
        """Appends a row to metrics.jsonl."""
        self._append(METRICS, row)

    def evaluation(self, row: Mapping[str, Any]) -> None:
        """Appends a row to eval.jsonl."""
        self._append(EVALUATIONS, row)

    def _append(self, log: str, row: Mapping[str, Any]) -> None:
        plain = json_safe(row)
        files.write_all(self._files[log], json.dumps(plain, allow_nan=False).encode() + b"\n")
        if self._tensorboard:
            self._tensorboard.append(log, plain)

    def sync(self) -> None:
        """Puts every row so far on the disk. TensorBoard needs no sync: opening rebuilds it from these."""
        with self._close_lock:
            for file in self._files.values():
                if not file.closed:
                    os.fsync(file.fileno())

    def repair(self) -> None:
        """Puts back a log that was deleted or replaced, from the file that is still open here."""
        for log, file in self._files.items():
            path, status = Path(file.name), os.fstat(file.fileno())
            if status.st_size < self._sizes[log]:
                warn(f"{path} was shortened by another program. The curves will have a gap.")
            self._sizes[log] = status.st_size
            if path.exists() and os.path.samestat(path.stat(), status):
                continue
            with files.publishing(path) as draft, draft.open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
            with self._close_lock:
                self._files[log] = self._opened.enter_context(io.FileIO(path, "a+"))
                file.close()
            warn(f"{path} was deleted or replaced during training. It has been restored, with all its rows.")

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with self._close_lock:
                self._opened.close()


def _truncate_after(step: int, file: io.FileIO) -> None:
    """Drops the rows after `step`. Truncating is atomic, and needs no free space."""
    path = Path(file.name)
    with contextlib.closing(lines_backwards(path)) as lines:
        size = next((end for row, end in lines if row and row["step"] <= step), 0)
        recent = itertools.islice(lines, MAX_SAMPLED_ROWS)
        if bad_lines := sum(not row or row["step"] > step for row, _ in recent):
            warn(f"{path} has {bad_lines} lines that are damaged or out of order. Curves may have gaps.")
    file.truncate(size)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":
            files.write_all(file, b"\n")
