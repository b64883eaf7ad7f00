"""The thread that commits checkpoints and applies retention."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_jax.config.schema import CheckpointConfig
from ppo_jax.run import checkpoints, index
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.worker import Worker
from ppo_jax.utils import files


@dataclass(frozen=True)
class Save:
    record: Mapping[str, Any]
    arrays: Mapping[str, Any]  # a copy that no dispatch will donate; it may still be on the device
    only_if_best: bool

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def score(self) -> float | None:
        return self.record["score"]


def prune(kept: Sequence[Checkpoint], settings: CheckpointConfig) -> list[Checkpoint]:
    """Deletes the checkpoints that retention drops, and returns the rest."""
    staying = index.retained(kept, settings.keep_last, settings.keep_best)
    for checkpoint in kept:
        if checkpoint not in staying and checkpoint.path.exists():
            files.remove(checkpoint.path)
    return staying


class Writer(Worker[Save]):
    """Saves in order of steps, and prunes only after a commit.

    Args:
        sync_logs: Called before each commit, so that a checkpoint is never ahead of its curve.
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
        self._leaders = [_Score(c.step, c.score) for c in index.ranked(kept)[: settings.keep_best]]
        super().__init__("checkpoint writer", self._write)

    def offer(self, save: Save) -> bool:
        """Queues a save, unless it is only wanted as one of the best and is not. Never waits."""
        entries = [*self._leaders, _Score(save.step, save.score)]
        self._leaders = index.ranked(entries)[: self._settings.keep_best]
        leading = {leader.step for leader in self._leaders}
        if save.only_if_best and save.step not in leading:
            return False

        def without_overtaken(waiting: list[Save]) -> list[Save]:
            # Only after the last periodic save: a run that resumed from that one must find its best.
            settled = max((i + 1 for i, other in enumerate(waiting) if not other.only_if_best), default=0)
            return waiting[:settled] + [other for other in waiting[settled:] if other.step in leading]

        self.submit(save, without_overtaken)
        return True

    def backlog(self) -> int:
        """How many periodic saves are not committed yet."""
        return sum(not save.only_if_best for save in self.unfinished())

    def _write(self, save: Save) -> None:
        arrays = {name: np.asarray(array) for name, array in save.arrays.items()}
        self._sync_logs()
        checkpoint = checkpoints.write(self._run.checkpoint_folder / str(save.step), save.record, arrays)
        self.kept = [*self.kept, checkpoint]
        self.kept = prune(self.kept, self._settings)
        self._on_commit(checkpoint, arrays, self.kept)


@dataclass(frozen=True)
class _Score:
    step: int
    score: float | None
