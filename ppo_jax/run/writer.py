"""Commits checkpoints on a background thread, and deletes those that are no longer kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_jax.config.schema import CheckpointConfig
from ppo_jax.run import checkpoints, history, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.job_thread import JobThread
from ppo_jax.run.record import CheckpointRecord
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint that has yet to be written."""

    record: CheckpointRecord
    arrays: Mapping[str, Any]  # a copy that no dispatch will donate; it may still be on the device
    only_if_best: bool  # it follows an evaluation, and no periodic save is due


def prune(kept: Sequence[Checkpoint], settings: CheckpointConfig) -> list[Checkpoint]:
    """Deletes the checkpoints that are neither among the last nor the best, and returns the rest."""
    retained_checkpoints = index.retained(kept, settings.keep_last, settings.keep_best)
    for checkpoint in kept:
        if checkpoint not in retained_checkpoints and checkpoint.path.exists():
            files.remove(checkpoint.path)
    return retained_checkpoints


Job = PendingCheckpoint | Callable[[], None]


class CheckpointWriter(JobThread[Job]):
    """Saves checkpoints on a thread, in order of steps, and prunes only after a commit.

    A function that is submitted runs in the same order, so no later checkpoint exists without its result.

    Args:
        sync_logs: Called before each commit, so that a checkpoint is never ahead of the logs.
        on_commit: Called on this thread with the new checkpoint, its arrays, and all that are kept.
    """

    def __init__(
        self,
        run: RunDirectory,
        kept: Sequence[Checkpoint],
        settings: CheckpointConfig,
        sync_logs: Callable[[], None],
        on_commit: Callable[[Checkpoint, Arrays, list[Checkpoint]], None],
    ) -> None:
        self.kept = list(kept)
        self._run, self._settings, self._sync_logs, self._on_commit = run, settings, sync_logs, on_commit
        self._best = index.ranked(checkpoint.record for checkpoint in kept)[: settings.keep_best]
        super().__init__("checkpoint writer", self._write)

    def offer(self, save: PendingCheckpoint) -> bool:
        """Queues a save without waiting. Returns False if it is `only_if_best` and not among the best."""
        self._best = index.ranked([*self._best, save.record])[: self._settings.keep_best]
        best_steps = {entry.step for entry in self._best}
        if save.only_if_best and save.record.step not in best_steps:
            return False

        def drop_beaten_saves(waiting: list[Job]) -> list[Job]:
            # Saves up to the last periodic one stay: a run that resumes from it must find the best before it.
            num_protected = max((i + 1 for i, job in enumerate(waiting) if _is_periodic(job)), default=0)
            return waiting[:num_protected] + [
                job for job in waiting[num_protected:] if callable(job) or job.record.step in best_steps
            ]

        self.submit(save, drop_beaten_saves)
        return True

    def backlog(self) -> int:
        """Returns the number of periodic saves that are not committed yet."""
        return sum(map(_is_periodic, self.unfinished()))

    def _write(self, save: Job) -> None:
        if callable(save):
            self._run.check_owner()
            return save()
        arrays = {name: np.asarray(array) for name, array in save.arrays.items()}
        self._sync_logs()
        self._run.check_owner()
        if self.kept and self.kept[-1].step == save.record.step:  # its evaluation has been made up
            # Its models lack what that has found. They go first, so that a kill cannot leave them in place.
            for model in self._run.path.glob(f"exports/*/**/step-{save.record.step}.onnx"):
                if model.parent.name != history.FOLDER or model.parent.parent.name == "exports":
                    model.unlink()
            checkpoint = self.kept[-1].with_record(save.record)
        else:
            checkpoint = checkpoints.write(
                self._run.checkpoint_folder / str(save.record.step), save.record, arrays
            )
        self.kept = [*(older for older in self.kept if older.step != save.record.step), checkpoint]
        self.kept = prune(self.kept, self._settings)
        self._on_commit(checkpoint, arrays, self.kept)


def _is_periodic(job: Job) -> bool:
    return isinstance(job, PendingCheckpoint) and not job.only_if_best
