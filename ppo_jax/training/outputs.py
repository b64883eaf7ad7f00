"""This module holds where a run's results go: logs, callbacks, and the background threads."""

import math
import queue
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.envs.host.metrics import as_number
from ppo_jax.errors import UsageError
from ppo_jax.export.directory import ExportDirectory, ExportThread
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.history import HistoryExporter
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run.callbacks import CALLBACK_PREFIX, STOP, Callback, Status
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.mirror.upload import MirrorThread
from ppo_jax.run.writer import CheckpointWriter
from ppo_jax.utils.files import writing_the_run
from ppo_jax.utils.json import json_safe

_CHECK_SECONDS = 1.0  # between looks at whether the directory and its logs are still in place


class CallbackList:
    """A CallbackList calls a run's callbacks on the training thread, and gathers the reasons to stop.

    Attributes:
        stop_status: The status with which training was first asked to end.
        failure: The run's first error. It is raised once everything that can be is saved.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = list(callbacks)
        self.stop_status: Status | None = None
        self.failure: BaseException | None = None
        self._posted: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def add(self, callback: Callback) -> None:
        self._callbacks.append(callback)

    def request_stop(self, status: Status) -> None:
        self.stop_status = self.stop_status or status

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.request_stop("failed")

    def forget_failure(self) -> None:
        """Lets training go on after a failure that has been dealt with. Any other reason to stop stays."""
        self.failure, self.stop_status = None, None if self.stop_status == "failed" else self.stop_status

    def call(self, event: str, *args: Any) -> None:
        """Calls the method `event` of each callback."""
        for callback in list(self._callbacks):
            try:
                if getattr(callback, event)(*args) is STOP:
                    self.request_stop("stopped")
            except Exception as error:
                self.fail(error)

    def extend(self, method: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a row with the metrics that the method `method` of each callback adds to it."""
        extended = dict(row)
        for callback in list(self._callbacks):
            if getattr(getattr(callback, method), "__func__", None) is getattr(Callback, method):
                continue  # it adds none, and copying the row for it takes time
            try:
                added = getattr(callback, method)(json_safe(extended))
                extended |= _checked_metrics(added, f"{type(callback).__name__}.{method}")
            except Exception as error:
                self.fail(error)
        return extended

    def post(self, event: str, *args: Any) -> None:
        """Queues an event for `deliver`. Any thread may call it."""
        self._posted.put((event, args))

    def deliver(self) -> None:
        """Calls the callbacks for the events that other threads have posted."""
        while not self._posted.empty():
            event, args = self._posted.get()
            self.call(event, *args)


def _checked_metrics(added: Any, source: str) -> dict[str, float]:
    """Returns a callback's metrics by their keys in the logs."""
    if added is None:
        return {}
    if not isinstance(added, Mapping):
        raise UsageError(f"{source} returned {added!r:.200}. Return a dict of numbers by name, or None.")
    metrics = {}
    for name, value in added.items():
        # `callback/episode_return` would be read as the return of a behavior.
        if not isinstance(name, str) or name in ("", "episode_return"):
            raise UsageError(f"{source} cannot call a metric {name!r}. Give it another name, as a string.")
        if (number := math.nan if value is None else as_number(value)) is None:
            raise UsageError(f"{source} gave {value!r:.200} for {name}. Give one number, a bool or None.")
        metrics[CALLBACK_PREFIX + name] = number
    return metrics


class RunOutputs:
    """RunOutputs are a run's logs, its checkpoint writer, and the exporter that follows each commit."""

    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        kept: Sequence[Checkpoint],
        export_dir: ExportDirectory,
        exporters: Mapping[str, OnnxExporter],
        callbacks: CallbackList,
        mirror: MirrorThread | None,
    ) -> None:
        self.callbacks, self._run, self._mirror = callbacks, run, mirror
        self._checked_at = time.monotonic()
        is_due = bool(kept) and kept[-1].evaluation_is_due and config.eval.enabled
        with writing_the_run():
            self._logs = RunLogs(run.path, config, kept[-1].step if kept else 0, is_due)
        self.history = HistoryExporter(run, exporters, config.export.history)
        self.export_thread = ExportThread(export_dir, exporters, self._update_mirror)
        self.writer = CheckpointWriter(run, kept, config.checkpoint, self._logs.sync, self._committed)

    def _committed(self, checkpoint: Checkpoint, arrays: Arrays, kept: list[Checkpoint]) -> None:
        self.callbacks.post("on_checkpoint", checkpoint.step, checkpoint.path)
        self.export_thread.enqueue(checkpoint, arrays, kept)
        self._update_mirror(kept)

    def _update_mirror(self, kept: list[Checkpoint] | None = None) -> None:
        if self._mirror:
            self._mirror.update(kept)

    def log_metrics(self, row: Mapping[str, Any]) -> None:
        row = self.callbacks.extend("add_metrics", row)
        with writing_the_run():
            self._logs.metrics(row)
        self.callbacks.call("on_metrics", json_safe(row))

    def log_evaluation(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Logs a row with the callbacks' metrics, and returns that."""
        row = self.callbacks.extend("add_evaluation_metrics", row)
        with writing_the_run():
            self._logs.evaluation(row)
        self.callbacks.call("on_evaluation", json_safe(row))
        return row

    def poll(self) -> None:
        """Passes the background threads' events and failures to the callbacks."""
        self.callbacks.deliver()
        checks = [thread.check for thread in (self.writer, self.export_thread, self._mirror) if thread]
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            checks.insert(0, self._check_directory)
        for check in checks:
            try:
                check()
            except Exception as error:
                self.callbacks.fail(error)

    @writing_the_run()
    def _check_directory(self) -> None:
        self._checked_at = time.monotonic()
        self._run.check_owner()
        self._logs.repair()

    def seconds_to_close(self) -> float:
        """Estimates how long `close` would take, with one more checkpoint to go."""
        threads = (self.writer, self.export_thread)
        local = sum((1 + len(thread.unfinished())) * thread.longest for thread in threads)
        return local + (2 * self._mirror.longest if self._mirror else 0)

    def close(self, abandon: bool = False) -> None:
        """Waits until all is saved and exported, or with `abandon` for just the jobs under way."""
        try:
            self.writer.close(abandon)
            self.export_thread.close(abandon)
            self._checked_at = -math.inf
            self.poll()
        except BaseException:  # a second signal: nothing may go on writing once the lock is gone
            self.writer.close(abandon=True)
            self.export_thread.close(abandon=True)
            raise
        finally:
            with writing_the_run():
                self._logs.close()
