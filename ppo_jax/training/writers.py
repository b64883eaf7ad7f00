"""Writes a run's results as they come: its logs at once, and checkpoints and models on background threads."""

from collections.abc import Mapping, Sequence

from ppo_jax.export.directory import ExportDirectory, ExportThread
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import Row
from ppo_jax.run.mirror.upload import MirrorThread
from ppo_jax.run.writer import CheckpointWriter
from ppo_jax.spaces import Arrays
from ppo_jax.training.callback_list import CallbackList
from ppo_jax.training.failure import FirstFailure
from ppo_jax.utils.files import writing_the_run
from ppo_jax.utils.json import json_safe


class Writers:
    """A run's open logs, its checkpoint writer, and the exporter and the mirror that follow each commit."""

    def __init__(
        self,
        directory: RunDirectory,
        kept: Sequence[Checkpoint],
        logs: RunLogs,
        models: ExportDirectory,
        exporters: Mapping[str, OnnxExporter],
        callbacks: CallbackList,
        mirror: MirrorThread | None,
    ) -> None:
        self._directory, self._logs, self._callbacks, self._mirror = directory, logs, callbacks, mirror
        self.exports = ExportThread(models, exporters, self._update_mirror)
        self.checkpoints = CheckpointWriter(
            directory, kept, directory.config().checkpoint, logs.sync, self._committed
        )
        self._may_fail = [x for x in (callbacks, self.checkpoints, self.exports, mirror) if x]

    def _committed(self, checkpoint: Checkpoint, arrays: Arrays, kept: list[Checkpoint]) -> None:
        self._callbacks.post("on_checkpoint", checkpoint.step, checkpoint.path)
        self.exports.enqueue(checkpoint, arrays, kept)
        self._update_mirror(kept)

    def _update_mirror(self, kept: list[Checkpoint] | None = None) -> None:
        if self._mirror:
            self._mirror.update(kept)

    def log_metrics(self, row: Row) -> None:
        row = self._callbacks.extend("add_metrics", row)
        with writing_the_run():
            self._logs.metrics(row)
        self._callbacks.call("on_metrics", json_safe(row))

    def log_evaluation(self, row: Row) -> Row:
        """Logs a row with the callbacks' metrics, and returns that."""
        row = self._callbacks.extend("add_evaluation_metrics", row)
        with writing_the_run():
            self._logs.evaluation(row)
        self._callbacks.call("on_evaluation", json_safe(row))
        return row

    def poll(self) -> None:
        """Tells the callbacks of the threads' events, and raises any failure of a thread or a callback."""
        self._callbacks.deliver()
        for part in self._may_fail:
            part.check()

    @writing_the_run()
    def check_directory(self) -> None:
        """Raises unless the directory is still this trainer's, and puts back a log that was deleted."""
        self._directory.check_owner()
        self._logs.repair()

    def seconds_to_close(self) -> float:
        """Estimates how long `close` would take, with one more checkpoint to go."""
        threads = (self.checkpoints, self.exports)
        local = sum((1 + len(thread.unfinished())) * thread.longest for thread in threads)
        return local + (2 * self._mirror.longest if self._mirror else 0)

    def close(self, failure: FirstFailure) -> None:
        """Waits until all is saved and exported. Every failure of a thread or callback goes to `failure`."""
        self.checkpoints.close()
        self.exports.close()
        self._callbacks.deliver()
        for check in (self.check_directory, *(part.check for part in self._may_fail)):
            with failure:
                check()
        with failure, writing_the_run():
            self._logs.close()

    def abandon(self) -> None:
        """Waits for just the jobs under way, since nothing may go on writing once the lock is gone."""
        self.checkpoints.close(abandon=True)
        self.exports.close(abandon=True)
        with writing_the_run():
            self._logs.close()
