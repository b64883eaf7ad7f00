"""This module holds where a run's results go: logs, callbacks, and the two background threads."""

import queue
from collections.abc import Mapping, Sequence
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.export.directory import ExportDirectory, ExportThread
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run.callbacks import STOP, Callback, Status
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.writer import CheckpointWriter
from ppo_jax.utils.files import writing_the_run
from ppo_jax.utils.json import json_safe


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

    def call(self, event: str, *args: Any) -> None:
        """Calls the method `event` of each callback."""
        for callback in list(self._callbacks):
            try:
                if getattr(callback, event)(*args) is STOP:
                    self.request_stop("stopped")
            except Exception as error:
                self.fail(error)

    def post(self, event: str, *args: Any) -> None:
        """Queues an event for `deliver`. Any thread may call it."""
        self._posted.put((event, args))

    def deliver(self) -> None:
        """Calls the callbacks for the events that other threads have posted."""
        while not self._posted.empty():
            event, args = self._posted.get()
            self.call(event, *args)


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
    ) -> None:
        self.callbacks = callbacks
        with writing_the_run():
            self._logs = RunLogs(run.path, config, kept[-1].step if kept else 0)
        self.export_thread = ExportThread(export_dir, exporters)
        self.writer = CheckpointWriter(run, kept, config.checkpoint, self._logs.sync, self._committed)

    def _committed(self, checkpoint: Checkpoint, arrays: Arrays, kept: list[Checkpoint]) -> None:
        self.callbacks.post("on_checkpoint", checkpoint.step, checkpoint.path)
        self.export_thread.enqueue(checkpoint, arrays, kept)

    def log_metrics(self, row: Mapping[str, Any]) -> None:
        with writing_the_run():
            self._logs.metrics(row)
        self.callbacks.call("on_metrics", json_safe(row))

    def log_evaluation(self, row: Mapping[str, Any]) -> None:
        with writing_the_run():
            self._logs.evaluation(row)
        self.callbacks.call("on_evaluation", json_safe(row))

    def poll(self) -> None:
        """Passes the background threads' events and failures to the callbacks."""
        self.callbacks.deliver()
        for worker in (self.writer, self.export_thread):
            try:
                worker.check()
            except Exception as error:
                self.callbacks.fail(error)

    def seconds_to_close(self) -> float:
        """Estimates how long `close` would take, with one more checkpoint to go."""
        return sum(
            (1 + len(worker.unfinished())) * worker.longest for worker in (self.writer, self.export_thread)
        )

    def close(self, abandon: bool = False) -> None:
        """Waits until all is saved and exported, or with `abandon` for just the jobs under way."""
        try:
            self.writer.close(abandon)
            self.export_thread.close(abandon)
        except BaseException:  # a second signal: nothing may go on writing once the lock is gone
            self.writer.close(abandon=True)
            self.export_thread.close(abandon=True)
            raise
        finally:
            with writing_the_run():
                self._logs.close()
        self.poll()
