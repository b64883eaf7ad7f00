"""Writes a run's TensorBoard event file, which is rebuilt from the logs at every start.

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

from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.envs.sharing import shared_settings
from ppo_jax.run.callbacks import CALLBACK_PREFIX
from ppo_jax.run.logs import EVALUATIONS, METRICS, Row
from ppo_jax.utils import imports
from ppo_jax.utils.files import write_all
from ppo_jax.utils.json import infinity_as_text

# tensorboardX's own __init__ imports torch, boto3 and Google's cloud client wherever they are installed.
with imports.without_init("tensorboardX"):
    from tensorboardX.crc32c import crc32c
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

_PREFIX = "events.out.tfevents.ppo_jax."
_NOT_PLOTTED = {METRICS: ("step", "iteration"), EVALUATIONS: ("step", "iteration", "elapsed_seconds")}
_GROUPS = {
    "episode_return": "episode",
    "episode_length": "episode",
    "episodes": "episode",
    "lesson": "episode",
    "lesson_mean": "episode",
    "elo": "episode",
    "cloning_loss": "loss",
    "policy_loss": "loss",
    "value_loss": "loss",
    "entropy": "loss",
    "elapsed_seconds": "time",
    "steps_per_second": "time",
}


class TensorBoardWriter:
    """Starts a new event file with the rows so far, and appends later rows to it.

    It writes on the caller's thread, with one system call for each row.
    """

    def __init__(self, directory: Path, config: Config, rows_by_log: Mapping[str, Sequence[Row]]) -> None:
        directory.mkdir(exist_ok=True)
        older_files = sorted(directory.glob(_PREFIX + "[0-9]" * 8))
        path = directory / f"{_PREFIX}{int(older_files[-1].name[-8:]) + 1 if older_files else 0:08}"
        # Rows are dated by training time, so that the time axes have no gaps at restarts.
        times = (row.get("elapsed_seconds") or 0 for rows in rows_by_log.values() for row in rows)
        self._start_time = time.time() - max(times, default=0)

        by_log = ([self._event(log, row) for row in rows] for log, rows in rows_by_log.items())
        events = heapq.merge(*by_log, key=lambda event: event.step)
        draft = directory / ".rebuilding"  # TensorBoard reads only names with "tfevents" in them
        try:
            with draft.open("wb") as file:
                file.writelines(map(_record, self._header_events(config)))
                file.writelines(map(_record, events))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

        # The Python loader never moves on from a file that has vanished, so the last one stays, emptied.
        for stale in older_files[:-1]:
            stale.unlink()
        if older_files:
            os.truncate(older_files[-1], 0)
        self._file = io.FileIO(path, "a")

    def append(self, log: str, row: Row) -> None:
        write_all(self._file, _record(self._event(log, row)))

    def close(self) -> None:
        self._file.close()

    def _header_events(self, config: Config) -> list[Any]:
        """Returns the events that start a file: its version, a session start and the settings."""
        # With no experiment summary, the HParams tab takes its columns from all the runs that it shows.
        hparams = HParamsPluginData()
        for key, value in dotted(infinity_as_text(shared_settings(config))).items():
            if value is not None:
                _set_value(hparams.session_start_info.hparams[_replace_surrogates(key)], value)
        settings = Event(wall_time=self._start_time)
        plugin = settings.summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
        plugin.plugin_name, plugin.content = "hparams", hparams.SerializeToString()
        return [
            Event(wall_time=self._start_time, file_version="brain.Event:2"),
            Event(wall_time=self._start_time, step=0, session_log=SessionLog(status=SessionLog.START)),
            settings,
        ]

    def _event(self, log: str, row: Row) -> Any:
        event = Event(wall_time=self._start_time + (row.get("elapsed_seconds") or 0), step=row["step"])
        for key, value in row.items():
            if isinstance(value, int | float) and key not in _NOT_PLOTTED[log]:
                event.summary.value.add(tag=_tag(log, key), simple_value=value)
        return event


def _tag(log: str, key: str) -> str:
    """Returns a log's key under a group, which TensorBoard shows as a pane."""
    if log == EVALUATIONS:
        return f"eval/{key}"
    if key.startswith(("env/", CALLBACK_PREFIX)):
        return key
    if "/env/" in key:
        return f"env/{key.replace('/env/', '/', 1)}"
    return f"{_GROUPS.get(key.rpartition('/')[2], 'update')}/{key}"


def _set_value(field: Any, value: object) -> None:
    """Puts a setting into a protobuf `Value`. The HParams tab shows only booleans, numbers and text."""
    if isinstance(value, bool):
        field.bool_value = value
    elif isinstance(value, int | float):
        field.number_value = float(value)
    else:
        field.string_value = _replace_surrogates(value if isinstance(value, str) else json.dumps(value))


def _replace_surrogates(text: str) -> str:
    """Replaces the surrogates that stand for a path's undecodable bytes, which protobuf refuses."""
    return text.encode(errors="replace").decode()


def _record(event: Any) -> bytes:
    """Encodes an event as a TFRecord. tensorboardX's RecordWriter flushes only by fsync, which stalls."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """Returns the masked CRC that a TFRecord has after its length and after its data."""
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
