"""This module holds the memory that a pool shares with its envs, and the commands that it gives them."""

import mmap

import numpy as np

from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.host.buffers import StepBuffers, StepLayouts

IDLE, RESET, STEP, CUT = range(4)

_CONTROL_ARRAYS = 6


class SharedBuffers(StepBuffers):
    """SharedBuffers adds to a step's arrays those that control each env of a pool, all `[envs]`.

    Args:
        seed_stride: What an env adds to its seed for its next episode: the number of envs on all hosts.
        memory: `num_bytes` of shared memory, if the envs step in other processes.

    Attributes:
        command: What each env does when its `EnvSlice` next runs: IDLE, RESET or STEP, or CUT to
            report the metrics of its running episode.
        seed: The seed for a reset, and from then on that of the running episode.
        lesson: The lesson for the next reset, as in `ResetOptionsWrapper`.
        episode_lesson: The lesson in which the running episode began.
        episode_steps: The steps taken in the running episode. The pool counts, and a reset zeroes them.
        busy_row: At the first row of each `EnvSlice`, the row that it is working on.
    """

    def __init__(self, layouts: StepLayouts, seed_stride: int, memory: mmap.mmap | None = None) -> None:
        words = np.frombuffer(bytearray(self.num_bytes(layouts)) if memory is None else memory, np.uint32)
        super().__init__(layouts, words[: layouts.size])
        self.seed_stride = seed_stride
        control = words[layouts.size :].view(np.int32).reshape(_CONTROL_ARRAYS, layouts.num_envs)
        self.command, self.seed, self.lesson, self.episode_lesson, steps, self.busy_row = control
        self.episode_steps = steps.view(np.uint32)  # so that an endless episode's count is never negative

    @staticmethod
    def num_bytes(layouts: StepLayouts) -> int:
        return 4 * (layouts.size + _CONTROL_ARRAYS * layouts.num_envs)

    def advance_seed(self, rows: int | np.ndarray) -> None:
        """Moves the seeds of `rows` on to those of their next episodes."""
        self.seed[rows] = episode_seed(self.seed[rows], self.seed_stride)


def half_of(rows: range, half: int) -> range:
    """Returns the earlier or later half of a worker's rows, so that its envs step in their usual order."""
    middle = (len(rows) + 1) // 2
    return rows[middle:] if half else rows[:middle]
