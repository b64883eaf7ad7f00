"""The training thread. It only dispatches, and reads each result while the next dispatch runs."""

import collections
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.ppo import Metrics
from ppo_jax.loggers.progress import Progress
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import strict
from ppo_jax.run.timeline import EarlyStopping
from ppo_jax.run.writer import Save
from ppo_jax.training import rows
from ppo_jax.training.build import Assembly
from ppo_jax.training.outputs import RunOutputs
from ppo_jax.training.pacing import DispatchScheduler
from ppo_jax.utils.console import info

_EXIT_SECONDS = 2.0  # kept in hand at a time limit, beside what saving is seen to take
_SLOW_DISK = 2e7  # bytes a second


@dataclass
class _Dispatch:
    first: int  # iterations before it
    last: int
    sent_at: float
    report: Metrics
    periodic: bool = False
    played: Mapping[str, EpisodeStats] | None = None
    snapshot: Mapping[str, Any] | None = None
    outcome: dict[str, Any] | None = None  # once read: what a checkpoint taken after it records


class Loop:
    """
    Args:
        record: What every checkpoint records of how the run is made.
        deadline: On the clock of `time.monotonic`.

    Attributes:
        longest_gap: The most seconds from a result's arrival to the next dispatch. The device is idle for
            that long only if it exceeds the dispatch that is queued meanwhile.
    """

    def __init__(
        self,
        assembly: Assembly,
        outlets: RunOutputs,
        record: Mapping[str, Any],
        start: Checkpoint | None,
        stop_at_step: int | None,
        deadline: float,
    ) -> None:
        self._assembly, self._program, self._timeline = assembly, assembly.program, assembly.timeline
        self._outlets, self._hooks, self._record, self._deadline = outlets, outlets.hooks, record, deadline
        self._began = self._read_at = time.monotonic()
        self._earlier_seconds = start.record["elapsed_seconds"] if start else 0.0
        self._standing = EarlyStopping.of(start.record) if start else EarlyStopping()
        self.pacer = DispatchScheduler(
            assembly.config, self._timeline, self._program.iteration, stop_at_step, self._began
        )
        self._first = self._program.iteration
        self._progress = Progress(self._timeline.step(self.pacer.last), self._timeline.step(self._first))
        self._queue: collections.deque[_Dispatch] = collections.deque()
        self._unsaved: _Dispatch | None = None
        self._decided = False  # by an evaluation, which makes any later dispatch void
        self._lesson: int | None = None
        self.longest_gap = 0.0

    def run(self) -> None:
        """Trains until there is a reason to stop, and leaves the last state with the writer."""
        self.pacer.state_bytes = sum(array.nbytes for array in self._program.snapshot().values())
        with self._progress:
            while self._program.iteration < self.pacer.end and not (self._hooks.stop or self._decided):
                self._dispatch()
                ahead = self._program.asynchronous and self.pacer.queues_ahead()
                while len(self._queue) > ahead:
                    self._read(self._queue.popleft())
                self._outlets.poll()
                if time.monotonic() + self._seconds_to_stop() >= self._deadline:
                    self._hooks.request("time_limit")
            while self._queue:
                self._read(self._queue.popleft())
        if (last := self._unsaved) and last.outcome:
            self._offer(last.outcome, last.snapshot or self._program.snapshot(), only_if_best=False)

    def _dispatch(self) -> None:
        program, first, sent_at = self._program, self._program.iteration, time.monotonic()
        try:
            report = program.advance(self.pacer.count(first))
        except Exception as error:  # such as a host env's: the state before it is sound, and is saved
            return self._hooks.fail(error)
        if first > self._first and program.asynchronous:
            self.longest_gap = max(self.longest_gap, time.monotonic() - self._read_at)
        backlog = self._outlets.writer.backlog() + sum(queued.periodic for queued in self._queue)
        due = self.pacer.due(program.iteration, time.monotonic(), backlog)
        dispatch = _Dispatch(first, program.iteration, sent_at, report, due.checkpoint)
        self._queue.append(dispatch)
        if due.evaluation or due.checkpoint:
            dispatch.snapshot = program.snapshot()
        try:
            dispatch.played = program.evaluate() if due.evaluation else None
        except Exception as error:
            self._hooks.fail(error)

    def _read(self, dispatch: _Dispatch) -> None:
        if self._decided:
            return
        config, step = self._assembly.config, self._timeline.step(dispatch.last)
        self._log(dispatch)
        score, clock = None, {"elapsed_seconds": self._elapsed(self._read_at)}
        if dispatch.played:
            row, score = rows.evaluation_row(dispatch.played, config)
            self._outlets.evaluation({"step": step, "iteration": dispatch.last, **row, **clock})
            self._standing = self._standing.after(score, config.eval)
            self._decided = self._standing.stop_reason(config.eval) is not None
        dispatch.outcome = clock | {
            "step": step,
            "iteration": dispatch.last,
            "score": score if config.checkpoint.keep_best else None,
            "standing": self._standing._asdict(),
        }
        saved = dispatch.snapshot and self._offer(dispatch.outcome, dispatch.snapshot, not dispatch.periodic)
        self._unsaved = None if saved else dispatch

    def _log(self, dispatch: _Dispatch) -> None:
        """Waits for a dispatch and writes its rows. Raises at the first NaN, so that it is never saved."""
        count, every = dispatch.last - dispatch.first, self._assembly.config.logging.every_iterations or 1
        reading = rows.HostMetrics(self._assembly.ppo, dispatch.report, count)
        began, self._read_at = max(self._read_at, dispatch.sent_at), time.monotonic()
        pace = max(self._read_at - began, 1e-6) / count
        self.pacer.observe(count, pace * count)
        for index in range(reading.sound):
            iteration = dispatch.first + index + 1
            if iteration % every == 0 or iteration == self.pacer.last:
                row = {"step": self._timeline.step(iteration), "iteration": iteration, **reading.row(index)}
                row["elapsed_seconds"] = self._elapsed(began + pace * (index + 1))
                row["steps_per_second"] = round(self._timeline.batch / pace, 1)
                self._outlets.metrics(row)
                self._announce(row)
                self._progress.note(strict(row))
        if reading.sound < count:
            raise reading.fault(self._timeline.step(dispatch.first + reading.sound + 1))
        self._progress.update(self._timeline.step(dispatch.last))

    def _announce(self, row: Mapping[str, Any]) -> None:
        if (lesson := row.get("lesson")) != self._lesson and lesson is not None:
            self._lesson, lessons = lesson, self._assembly.config.curriculum
            name = lessons[min(lesson, len(lessons) - 1)].name
            info(f"At step {row['step']:,} it is in lesson {lesson}{f', {name}' if name else ''}.")

    def _offer(self, outcome: Mapping[str, Any], snapshot: Mapping[str, Any], only_if_best: bool) -> bool:
        return self._outlets.writer.offer(Save({**outcome, **self._record}, snapshot, only_if_best))

    def _elapsed(self, at: float) -> float:
        return round(self._earlier_seconds + at - self._began, 4)

    def _seconds_to_stop(self) -> float:
        """If one more dispatch is sent."""
        saving = self._outlets.seconds_to_close() or self.pacer.state_bytes / _SLOW_DISK
        return (1 + len(self._queue)) * self.pacer.seconds_per_dispatch() * 1.5 + 2 * saving + _EXIT_SECONDS

    def figures(self) -> dict[str, Any]:
        """How this start went."""
        return {
            "steps": (self._program.iteration - self._first) * self._timeline.batch,
            "train_seconds": round(self._read_at - self._began, 4),
            "longest_gap_seconds": round(self.longest_gap, 4),
            "checkpoints_put_off": self.pacer.put_off,
        }
