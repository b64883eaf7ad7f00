"""Holds the memory that the copies of an env share with the trainer, and the commands that they get."""

import contextlib
import mmap
from collections.abc import Iterator

import numpy as np

from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout

LOST, WAIT, IDLE, RESET, STEP, RESTART, RETRY, REMAKE = range(-2, 6)
NOT_BUSY = -1

_CONTROL_ARRAYS = 6


class SharedBuffers(AgentBuffers):
    """Adds the arrays that control each copy, all `[envs]`. Several agents are one joint agent.

    Args:
        seed_stride: What an env adds to its seed for its next episode: the number of envs on all hosts.
        memory: `num_bytes` of shared memory, if the envs step in other processes.

    Attributes:
        command: What each env does when its `EnvSlice` next runs: IDLE, RESET or STEP, or RESTART,
            which also reports the metrics of the episode that it cuts short. After a fault, RETRY resets
            it and keeps the outcome, and REMAKE first makes it anew. Two more do nothing: WAIT keeps the
            env's episode, and LOST says that it has died with its worker.
        seed: The seed for a reset, and from then on that of the running episode.
        lesson: The lesson for the next reset, as in `ResetOptionsWrapper`.
        episode_lesson: The lesson in which the running episode began.
        episode_steps: The steps taken in the running episode. `EpisodeLog` counts, and a reset zeroes them.
        busy_row: At the first row of each `EnvSlice`, the row that it is working on, or NOT_BUSY.
    """

    def __init__(self, layout: BufferLayout, seed_stride: int, memory: mmap.mmap | None = None) -> None:
        words = np.frombuffer(bytearray(self.num_bytes(layout)) if memory is None else memory, np.uint32)
        super().__init__(layout, words[: layout.size])
        self.seed_stride = seed_stride
        control = words[layout.size :].view(np.int32).reshape(_CONTROL_ARRAYS, layout.slots)
        self.command, self.seed, self.lesson, self.episode_lesson, steps, self.busy_row = control
        self.episode_steps = steps.view(np.uint32)  # so that an endless episode's count is never negative

    @staticmethod
    def num_bytes(layout: BufferLayout) -> int:
        return 4 * (layout.size + _CONTROL_ARRAYS * layout.slots)

    @contextlib.contextmanager
    def kept(self, rows: slice) -> Iterator[dict[str, np.ndarray]]:
        """Puts back at the end all that some rows hold now. It yields a copy of their report."""
        control = self.command, self.seed, self.lesson, self.episode_lesson, self.episode_steps
        arrays = [*self.report.values(), *self.final_obs.values(), *self.actions.values(), *control]
        copies = [array[rows].copy() for array in arrays]
        try:
            yield dict(zip(self.report, copies, strict=False))
        finally:
            for array, copy in zip(arrays, copies, strict=True):
                array[rows] = copy

    @contextlib.contextmanager
    def waiting(self, rows: np.ndarray) -> Iterator[None]:
        """Keeps the envs in `rows` from stepping while others carry out a command."""
        self.command[rows[self.command[rows] == STEP]] = WAIT
        try:
            yield
        finally:
            self.command[rows[self.command[rows] == WAIT]] = STEP

    def advance_seed(self, rows: int | np.ndarray) -> None:
        """Moves the seeds of `rows` on to those of their next episodes."""
        self.seed[rows] = episode_seed(self.seed[rows], self.seed_stride)


def half_of(rows: range, half: int) -> range:
    """Returns the earlier or later half of a worker's rows, so that its envs step in their usual order."""
    middle = (len(rows) + 1) // 2
    return rows[middle:] if half else rows[:middle]
