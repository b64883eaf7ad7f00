"""Where training's results go: logs, the screen, callbacks, and the two background threads."""

import queue
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.export.exporter import ExportDirectory, ExportWorker
from ppo_jax.export.model import OnnxExporter
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run.callbacks import STOP, Callback, Status
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import strict
from ppo_jax.run.writer import Writer
from ppo_jax.utils.files import writing_the_run


class CallbackList:
    """Calls the callbacks on the training thread, and gathers the reasons to stop.

    Attributes:
        stop: The status with which training has been asked to end.
        failure: The first error that leaves the state fit to be saved, and is raised once it is.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = list(callbacks)
        self.stop: Status | None = None
        self.failure: BaseException | None = None
        self._posted: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def request(self, status: Status) -> None:
        self.stop = self.stop or status

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.request("failed")

    def call(self, event: str, *args: Any) -> None:
        for callback in list(self.callbacks):
            try:
                if getattr(callback, event)(*args) is STOP:
                    self.request("stopped")
            except Exception as error:
                self.fail(error)

    def post(self, event: str, *args: Any) -> None:
        """From any thread."""
        self._posted.put((event, args))

    def deliver(self) -> None:
        while not self._posted.empty():
            event, args = self._posted.get()
            self.call(event, *args)

    def exported(self, step: int, path: Path) -> None:
        self.post("on_export", step, path)


class RunOutputs:
    """Closing it waits until all that was offered to `writer` is saved and exported."""

    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        kept: Sequence[Checkpoint],
        export_dir: ExportDirectory,
        exporters: Mapping[str, OnnxExporter],
        hooks: CallbackList,
    ) -> None:
        self.hooks = hooks
        with writing_the_run():
            self._logs = RunLogs(run.path, config, kept[-1].step if kept else 0)
        self.exporter = ExportWorker(export_dir, exporters)
        self.writer = Writer(run, kept, config.checkpoint, self._logs.sync, self._committed)

    def _committed(self, checkpoint: Checkpoint, arrays: Arrays, kept: list[Checkpoint]) -> None:
        self.hooks.post("on_checkpoint", checkpoint.step, checkpoint.path)
        self.exporter.committed(checkpoint, arrays, kept)

    def metrics(self, row: Mapping[str, Any]) -> None:
        with writing_the_run():
            self._logs.metrics(row)
        self.hooks.call("on_metrics", strict(row))

    def evaluation(self, row: Mapping[str, Any]) -> None:
        with writing_the_run():
            self._logs.evaluation(row)
        self.hooks.call("on_evaluation", strict(row))

    def poll(self) -> None:
        """Hears from the background threads."""
        self.hooks.deliver()
        for worker in (self.writer, self.exporter):
            try:
                worker.check()
            except Exception as error:
                self.hooks.fail(error)

    def seconds_to_close(self) -> float:
        """An estimate, with one more checkpoint to go."""
        return sum((1 + len(worker.unfinished())) * worker.longest for worker in (self.writer, self.exporter))

    def close(self, abandon: bool = False) -> None:
        try:
            self.writer.close(abandon)
            self.exporter.close(abandon)
        except BaseException:  # a second signal: nothing may go on writing once the lock is gone
            self.writer.close(abandon=True)
            self.exporter.close(abandon=True)
            raise
        finally:
            with writing_the_run():
                self._logs.close()
        self.poll()
