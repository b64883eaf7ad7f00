"""The run as TensorBoard shows it: one event file, rebuilt from the logs at every start.

A TensorBoard that is already running remembers the rows that a restart drops. The rebuilt file has a later
name, so that it is read from its start, and corrects both of TensorBoard's loaders: the Python one forgets
everything at a session start at step 0, and the fast one forgets a curve's later steps when an earlier
one arrives.
"""

import heapq
import io
import json
import os
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams

from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.loggers.jsonl import append
from ppo_jax.run.logs import Row

_PREFIX = "events.out.tfevents.ppo_jax."
_GROUPS = {
    "episode_return": "episode",
    "episode_length": "episode",
    "episodes": "episode",
    "lesson": "episode",
    "elo": "episode",
    "cloning_loss": "loss",
    "policy_loss": "loss",
    "value_loss": "loss",
    "entropy": "loss",
    "elapsed_seconds": "time",
    "steps_per_second": "time",
}


class TensorBoardWriter:
    """Writes on the caller's thread, with one system call a row."""

    def __init__(
        self, directory: Path, config: Config, metrics: Sequence[Row], evaluations: Sequence[Row]
    ) -> None:
        directory.mkdir(exist_ok=True)
        older = sorted(directory.glob(_PREFIX + "[0-9]" * 8))
        path = directory / f"{_PREFIX}{int(older[-1].name[-8:]) + 1 if older else 0:08}"
        # Rows are dated by training time, so that the time axes have no gaps at restarts.
        trained = max((row.get("elapsed_seconds") or 0 for row in [*metrics, *evaluations]), default=0)
        self._began = time.time() - trained

        events = heapq.merge(
            (self._event(row, _training_scalars(row)) for row in metrics),
            (self._event(row, _evaluation_scalars(row)) for row in evaluations),
            key=lambda event: event.step,
        )
        draft = directory / ".rebuilding"  # TensorBoard reads only names with "tfevents" in them
        try:
            with draft.open("wb") as file:
                file.writelines(map(_record, self._opening(config)))
                file.writelines(map(_record, events))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

        # The Python loader never moves on from a file that has vanished, so the last one stays, emptied.
        for stale in older[:-1]:
            stale.unlink()
        if older:
            os.truncate(older[-1], 0)
        self._file = io.FileIO(path, "a")

    def metrics(self, row: Mapping[str, Any]) -> None:
        append(self._file, _record(self._event(row, _training_scalars(row))))

    def evaluation(self, row: Mapping[str, Any]) -> None:
        append(self._file, _record(self._event(row, _evaluation_scalars(row))))

    def close(self) -> None:
        self._file.close()

    def _opening(self, config: Config) -> list[Any]:
        settings = {
            key: json.dumps(value) if isinstance(value, list) else value
            for key, value in dotted(config.model_dump()).items()
        }
        # With no experiment summary, the HParams tab takes its columns from all the runs that it shows.
        _, session, _ = hparams(
            {_utf8(key): _utf8(v) if isinstance(v, str) else v for key, v in settings.items()}, {}
        )
        return [
            Event(wall_time=self._began, file_version="brain.Event:2"),
            Event(wall_time=self._began, step=0, session_log=SessionLog(status=SessionLog.START)),
            Event(wall_time=self._began, summary=session),
        ]

    def _event(self, row: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        event = Event(wall_time=self._began + (row.get("elapsed_seconds") or 0), step=row["step"])
        for tag, value in scalars.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=tag, simple_value=value)
        return event


def _training_scalars(row: Mapping[str, Any]) -> dict[str, Any]:
    """A tag is the row's key under a group, which TensorBoard shows as one pane."""
    return {_tag(key): value for key, value in row.items() if key not in ("step", "iteration")}


def _tag(key: str) -> str:
    if key.startswith("env/"):
        return key
    if "/env/" in key:
        return f"env/{key.replace('/env/', '/', 1)}"
    return f"{_GROUPS.get(key.rpartition('/')[2], 'update')}/{key}"


def _evaluation_scalars(row: Mapping[str, Any]) -> dict[str, Any]:
    return {f"eval/{key}": v for key, v in row.items() if key not in ("step", "iteration", "elapsed_seconds")}


def _utf8(text: str) -> str:
    """Protobuf refuses the surrogates that stand for a path's undecodable bytes."""
    return text.encode(errors="replace").decode()


def _record(event: Any) -> bytes:
    """One TFRecord. tensorboardX's RecordWriter can hand bytes to the OS only with an fsync, which stalls."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc32c(length)) + data + struct.pack("<I", masked_crc32c(data))
