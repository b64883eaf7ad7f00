"""metrics.jsonl and eval.jsonl: the record of a run, from which every curve is drawn."""

import contextlib
import io
import json
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.run import files
from ppo_jax.run.progress import warn

METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"

Row = dict[str, Any]


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """The rows of a log, or none if it is missing. Safe beside a trainer: a torn line is left out."""
    return [row for row, _ in _lines(Path(path)) if row is not None]


def last_return(rows: Sequence[Row]) -> float | None:
    """With several behaviors, the mean of theirs."""
    for row in reversed(rows):
        found = [x for key, x in row.items() if re.fullmatch(r"((?!env/)[^/]+/)?episode_return", key)]
        if found and None not in found:
            return sum(found) / len(found)
    return None


def strict(row: Mapping[str, Any]) -> Row:
    """The row with Python's numbers in place of numpy's, and None for NaN and infinity."""
    values = {key: value.item() if hasattr(value, "item") else value for key, value in row.items()}
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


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
            self._board = None
            if config.logging.tensorboard:
                # tensorboardX takes half a second to import, which readers of the logs need not pay.
                from ppo_jax.run.tensorboard import Board

                self._board = Board(run_dir / "tensorboard", config, metrics, evaluations)
                opened.callback(self._board.close)
            self._opened = opened.pop_all()

    def metrics(self, row: Mapping[str, Any]) -> None:
        row = _append_row(self._metrics, row)
        if self._board:
            self._board.metrics(row)

    def evaluation(self, row: Mapping[str, Any]) -> None:
        row = _append_row(self._evaluations, row)
        if self._board:
            self._board.evaluation(row)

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


def _lines(path: Path) -> Iterator[tuple[Row | None, int]]:
    """Each line's row, or None if it is not one, and the offset of the line's end."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    end = 0
    for line in io.BytesIO(content):
        end += len(line)
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        yield row if isinstance(row, dict) and isinstance(row.get("step"), int) else None, end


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
