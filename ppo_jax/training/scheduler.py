"""Decides how many iterations the next dispatch runs, and what is due after it."""

import math
from typing import NamedTuple

from ppo_jax.algo.ppo import MAX_ITERATIONS_PER_DISPATCH
from ppo_jax.config.schema import Config
from ppo_jax.run import history
from ppo_jax.run.timeline import Timeline

DISPATCH_SECONDS = 0.25  # long enough to hide the host's work, short enough to stop on
MAX_BACKLOG = 8  # periodic saves in memory at once, if they are small
_BACKLOG_BYTES = 2**28


class Due(NamedTuple):
    """What is to follow a dispatch."""

    evaluation: bool
    checkpoint: bool
    history: bool


class DispatchScheduler:
    """Sizes one run's dispatches, and places its evaluations and checkpoints.

    Evaluations and the history's models fall on fixed iterations. Nothing else that is decided here can
    change a result.

    Args:
        iteration: The iterations that the run has behind it.
        final_step: Where its budget is spent.
        history_count: How many models its history is to have.
        state_bytes: The size of a snapshot, which bounds how many saves may wait in memory.

    Attributes:
        first, iteration: The run's iterations before this start, and with all that were dispatched since.
        last: The run's last iteration.
        put_off: How many periodic checkpoints had to wait for the writer.
    """

    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        iteration: int,
        final_step: int,
        stop_at_step: int | None,
        history_count: int,
        state_bytes: int,
        now: float,
    ) -> None:
        self._config, self._timeline, self.state_bytes = config, timeline, state_bytes
        self.first = self.iteration = iteration
        self.last = timeline.reaching(final_step)
        self._end = timeline.reaching(final_step if stop_at_step is None else min(final_step, stop_at_step))
        self.seconds_per_iteration: float | None = None
        self.put_off = 0
        self._count = 1
        self._saved_at, self._owed = now, False
        self._history = history.iterations(self.last, history_count)
        self._plan_from(iteration)

    def _plan_from(self, iteration: int) -> None:
        def next_one(every: int | None) -> float:
            return math.inf if every is None else self._timeline.next_multiple(iteration, every)

        settings = self._config.eval
        self._next_evaluation = (
            min(next_one(settings.every_steps), self.last) if settings.enabled else math.inf
        )
        self._next_checkpoint = next_one(self._config.checkpoint.every_steps)
        self._next_in_history = next((x for x in self._history if x > iteration), math.inf)

    def next_count(self) -> int:
        """Returns the iterations of the next dispatch, which ends no later than the next thing due."""
        next_due = min(self._next_evaluation, self._next_checkpoint, self._next_in_history)
        return max(int(min(self.iteration + self._count, self._end, next_due)) - self.iteration, 0)

    def steps_taken(self) -> int:
        return (self.iteration - self.first) * self._timeline.batch

    def observe(self, count: int, seconds: float) -> None:
        """Adapts the size of dispatches to how long one of `count` iterations took."""
        self.seconds_per_iteration = max(seconds, 1e-6) / count
        span = min(DISPATCH_SECONDS, self._config.checkpoint.every_seconds or math.inf)
        wanted = max(int(span / self.seconds_per_iteration), 1)
        self._count = min(wanted, 8 * self._count, MAX_ITERATIONS_PER_DISPATCH)

    def queues_ahead(self) -> bool:
        """Returns whether to send a dispatch before the last is read.

        Beside a long iteration the host's gap is nothing, and a second in the queue would delay a stop.
        """
        return self.seconds_per_iteration is not None and self.seconds_per_iteration < 4 * DISPATCH_SECONDS

    def seconds_per_dispatch(self) -> float:
        return self._count * (self.seconds_per_iteration or 0)

    def advance(self, count: int, now: float, backlog: int) -> Due:
        """Returns what is due after `count` more iterations, while `backlog` periodic saves are waiting."""
        self.iteration = iteration = self.iteration + count
        every_seconds = self._config.checkpoint.every_seconds or math.inf
        evaluation, in_history = iteration >= self._next_evaluation, iteration >= self._next_in_history
        fell_due = iteration >= self._next_checkpoint or now - self._saved_at >= every_seconds
        self._plan_from(iteration)
        if fell_due:
            self._saved_at = now
        has_room = backlog < min(max(_BACKLOG_BYTES // self.state_bytes, 2), MAX_BACKLOG)
        wanted = fell_due or self._owed
        self._owed = wanted and not has_room
        self.put_off += fell_due and not has_room
        return Due(evaluation, wanted and has_room, in_history)
