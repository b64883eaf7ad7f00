"""This module holds the training loop. It only dispatches, and reads each result while the next one runs."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.metrics import Metrics
from ppo_jax.errors import suggest
from ppo_jax.loggers.progress import Progress
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.timeline import EarlyStopping
from ppo_jax.run.writer import PendingCheckpoint
from ppo_jax.training import rows
from ppo_jax.training.outputs import RunOutputs
from ppo_jax.training.programs.base import TrainProgram
from ppo_jax.training.request import Limits
from ppo_jax.training.run_setup import RunSetup
from ppo_jax.training.scheduler import DispatchScheduler
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.json import json_safe

_EXIT_SECONDS = 2.0  # kept in hand at a time limit, beside what saving is seen to take
_SLOW_DISK = 2e7  # bytes a second

Snapshot = Mapping[str, Any]
Evaluation = Mapping[str, EpisodeStats]


def train_loop(
    program: TrainProgram, runs: Mapping[int, "RunController"], on_done: Callable[[int], None]
) -> None:
    """Advances a program until each of its runs has a reason to stop.

    Args:
        runs: By their index in the program.
        on_done: Called with a run's index, once its last state is with its checkpoint writer.
    """
    runs = dict(runs)

    def all_must_stop() -> bool:
        return all(run.must_stop() for run in list(runs.values()))

    results = _Results(program, all_must_stop)
    for index, run in runs.items():
        run.on_start(results.snapshot(index))
    for index, run in runs.items():
        run.make_up_evaluation(*results.of_run(index))
    while runs:
        wanted = {index: run.iterations_wanted() for index, run in runs.items()}
        if done := [index for index in runs if not wanted[index]]:
            for index in done:  # all saves start before any is waited for
                runs.pop(index).on_stop(functools.partial(results.snapshot, index))
            for index in done:
                on_done(index)
            continue
        iterations, sent_at = min(*wanted.values(), program.max_iterations), time.monotonic()
        try:
            with interrupts.interruptible(all_must_stop):
                metrics = program.advance(iterations)
        except interrupts.Interrupted:  # in a host env's rollout, which a rerun plays again
            continue
        except Exception as error:  # such as a host env's: the state before it is intact, and is saved
            for run in runs.values():
                run.callbacks.fail(error)
            continue
        results = _Results(program, all_must_stop)
        for index, run in runs.items():
            snapshot, evaluate = results.of_run(index)
            run.on_dispatch(iterations, sent_at, metrics[index], snapshot, evaluate, program.asynchronous)
        for run in runs.values():
            run.read_results(program.asynchronous)


class _Results:
    """_Results are the snapshot and the evaluation after one dispatch, each computed once for all runs."""

    def __init__(self, program: TrainProgram, should_stop: interrupts.ShouldStop) -> None:
        def evaluate() -> Sequence[Evaluation] | None:
            with contextlib.suppress(interrupts.Interrupted), interrupts.interruptible(should_stop):
                return program.evaluate()
            return None

        self._snapshots, self._evaluations = functools.cache(program.snapshot), functools.cache(evaluate)

    def snapshot(self, run: int) -> Snapshot:
        return self._snapshots()[run]

    def evaluation(self, run: int) -> Evaluation | None:
        """Returns None if it was cut short."""
        evaluations = self._evaluations()
        return evaluations[run] if evaluations else None

    def of_run(self, run: int) -> tuple[Callable[[], Snapshot], Callable[[], Evaluation | None]]:
        return functools.partial(self.snapshot, run), functools.partial(self.evaluation, run)


@dataclass
class _Dispatch:
    """A _Dispatch is one call of `TrainProgram.advance`, as one run sees it."""

    first: int  # the run's iterations before it
    last: int
    sent_at: float
    metrics: Metrics
    periodic_save: bool
    evaluation_is_due: bool
    in_history: bool
    evaluation: Evaluation | None = None  # None also if it was due, and failed or was cut short
    snapshot: Snapshot | None = None
    done_at: float | None = None  # if an evaluation came between that and its being read
    outcome: dict[str, Any] | None = None  # once read: what a checkpoint taken after it records


class RunController:
    """A RunController decides when one run evaluates, saves and stops, and logs its results.

    Its methods do not raise. A failure goes to `callbacks`, and the run then wants no more iterations.

    Args:
        metric_columns: From `PPO.metric_columns`.
        record: What every checkpoint records of how the run is made.
        start: The checkpoint that the run continues from.
    """

    def __init__(
        self,
        setup: RunSetup,
        metric_columns: Mapping[str, Sequence[str]],
        outputs: RunOutputs,
        record: Mapping[str, Any],
        start: Checkpoint | None,
        limits: Limits,
    ) -> None:
        self.callbacks = outputs.callbacks
        self._config, self._timeline, self._columns = setup.config, setup.timeline, metric_columns
        self._outputs, self._record, self._deadline = outputs, record, limits.deadline
        self._start, self._interrupt_at = start, limits.deadline
        self._began = self._read_at = time.monotonic()
        self._earlier_seconds = start.record["elapsed_seconds"] if start else 0.0
        self._early_stopping = EarlyStopping.of(start.record, setup.config.eval) if start else EarlyStopping()
        self._first_iteration = self._iteration = start.record["iteration"] if start else 0
        self._scheduler = DispatchScheduler(
            setup.config,
            setup.timeline,
            self._iteration,
            limits.stop_at_step,
            self._began,
            outputs.history.count,
        )
        steps = setup.timeline.step(self._scheduler.last), setup.timeline.step(self._iteration)
        self._display = contextlib.ExitStack()
        self._progress = self._display.enter_context(Progress(*steps))
        self._unread: collections.deque[_Dispatch] = collections.deque()
        self._unsaved: _Dispatch | None = None
        self._stopped_early = False  # by an evaluation, so that any later dispatch is dropped
        self._state_is_lost = False  # by a NaN or a failure to log, so that nothing more may be saved
        self._lesson: int | None = None
        self._has_warned_of_score = False
        # The most seconds from a result's arrival to the next dispatch. The device is idle for that long
        # only if it exceeds the dispatch that is queued meanwhile.
        self._longest_gap = 0.0

    def on_start(self, snapshot: Snapshot) -> None:
        """Notes the size of the state, which bounds how many saves may wait in memory."""
        self._scheduler.state_bytes = sum(array.nbytes for array in snapshot.values())
        self._interrupt_at = self._deadline - self._seconds_to_save()

    def iterations_wanted(self) -> int:
        """Returns the most iterations that the next dispatch may run, or 0 if the run is to stop."""
        if self.callbacks.stop_status or self._stopped_early or self._iteration >= self._scheduler.end:
            return 0
        return self._scheduler.next_count(self._iteration)

    def on_dispatch(
        self,
        iterations: int,
        sent_at: float,
        metrics: Metrics,
        snapshot: Callable[[], Snapshot],
        evaluate: Callable[[], Evaluation | None],
        asynchronous: bool,
    ) -> None:
        """Queues a dispatch that has just been sent, and sends any snapshot and evaluation after it."""
        with self._saving_nothing_on_error():
            first, self._iteration = self._iteration, self._iteration + iterations
            if first > self._first_iteration and asynchronous:
                self._longest_gap = max(self._longest_gap, time.monotonic() - self._read_at)
            backlog = self._outputs.writer.backlog() + sum(unread.periodic_save for unread in self._unread)
            due = self._scheduler.due(self._iteration, time.monotonic(), backlog)
            dispatch = _Dispatch(
                first, self._iteration, sent_at, metrics, due.checkpoint, due.evaluation, due.history
            )
            self._unread.append(dispatch)
            if any(due):
                dispatch.snapshot = snapshot()
            if due.evaluation:
                self._read_until(1)  # so that the earlier dispatch is not timed with the evaluation
                is_valid = rows.HostMetrics(self._columns, metrics, iterations).num_valid == iterations
                dispatch.done_at = time.monotonic()
                dispatch.evaluation = self._try(evaluate) if is_valid and not self._stopped_early else None

    def make_up_evaluation(
        self, snapshot: Callable[[], Snapshot], evaluate: Callable[[], Evaluation | None]
    ) -> None:
        """Plays any evaluation that was due when the run stopped, and gives its checkpoint the score."""
        if not (self._start and self._start.evaluation_is_due and self._config.eval.enabled):
            return
        with self._saving_nothing_on_error():
            info(f"Making up the evaluation of step {self._start.step:,}.")
            if evaluation := self._try(evaluate):
                self._read_at = time.monotonic()
                self._save(self._outcome(self._iteration, evaluation), snapshot(), only_if_best=False)
            elif self.callbacks.stop_status == "time_limit":
                warn("An evaluation does not fit in the time limit. Raise the limit, or lower eval.episodes.")

    def must_stop(self) -> bool:
        """Returns whether work that is under way is to be cut short. Any thread may call it."""
        if time.monotonic() >= self._interrupt_at:
            self.callbacks.request_stop("time_limit")
        return self.callbacks.stop_status is not None

    def read_results(self, asynchronous: bool) -> None:
        """Waits for the dispatches, except that a quick one stays queued to keep the device busy."""
        with self._saving_nothing_on_error():
            self._read_until(int(asynchronous and self._scheduler.queues_ahead()))
            self._outputs.poll()
            self._interrupt_at = self._deadline - self._seconds_to_save()
            dispatching = (1 + len(self._unread)) * self._scheduler.seconds_per_dispatch()
            if time.monotonic() + 1.5 * dispatching >= self._interrupt_at:
                self.callbacks.request_stop("time_limit")

    def on_stop(self, snapshot: Callable[[], Snapshot]) -> None:
        """Reads the remaining results, and hands the last state to the checkpoint writer."""
        with self._saving_nothing_on_error():
            self._read_until(0)
        self.close()
        with self._saving_nothing_on_error():
            if (last := self._unsaved) and last.outcome and not self._state_is_lost:
                self._save(last.outcome, last.snapshot or snapshot(), only_if_best=False)

    def close(self) -> None:
        """Ends the progress display."""
        self._display.close()

    def timings(self) -> dict[str, Any]:
        """Returns the `last_start` entry of run.json, apart from the time taken to start."""
        return {
            "steps": (self._iteration - self._first_iteration) * self._timeline.batch,
            "train_seconds": round(self._read_at - self._began, 4),
            "longest_gap_seconds": round(self._longest_gap, 4),
            "checkpoints_put_off": self._scheduler.put_off,
        }

    @contextlib.contextmanager
    def _saving_nothing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._state_is_lost = True
            self._unread.clear()
            self.callbacks.fail(error)

    def _read_until(self, still_queued: int) -> None:
        while len(self._unread) > still_queued:
            dispatch = self._unread.popleft()
            if not self._stopped_early:
                self._read(dispatch)

    def _read(self, dispatch: _Dispatch) -> None:
        self._log_metrics(dispatch)
        dispatch.outcome = self._outcome(dispatch.last, dispatch.evaluation)
        if dispatch.evaluation_is_due and not dispatch.evaluation:
            dispatch.outcome["evaluation_due"] = True
        if dispatch.snapshot and dispatch.in_history:
            self._outputs.writer.submit(
                self._outputs.history.job({**dispatch.outcome, **self._record}, dispatch.snapshot)
            )
        may_save = dispatch.periodic_save or dispatch.evaluation_is_due
        saved = (
            may_save
            and dispatch.snapshot
            and self._save(dispatch.outcome, dispatch.snapshot, not dispatch.periodic_save)
        )
        self._unsaved = None if saved else dispatch

    def _outcome(self, iteration: int, evaluation: Evaluation | None) -> dict[str, Any]:
        """Logs any evaluation, and returns what a checkpoint of that iteration records."""
        config, place = self._config, {"step": self._timeline.step(iteration), "iteration": iteration}
        score, elapsed = None, {"elapsed_seconds": self._elapsed(self._read_at)}
        if evaluation:
            row = self._outputs.log_evaluation(place | rows.evaluation_row(evaluation) | elapsed)
            score = self._score(row, rows.score_keys(config, evaluation))
            self._early_stopping = self._early_stopping.after(score, config.eval)
            self._stopped_early = self._early_stopping.stop_reason(config.eval) is not None
        score = score if config.checkpoint.keep_best else None
        return elapsed | place | {"score": score, "standing": self._early_stopping._asdict()}

    def _score(self, row: rows.Row, keys: Sequence[str]) -> float | None:
        if not (self._has_warned_of_score or any(key in row for key in keys)):
            self._has_warned_of_score = True
            warn(
                f"The evaluation of step {row['step']:,} has no {keys[0]}, so eval.metric gives it no score. "
                f"{suggest(keys[0], row)} A key of a host env's info needs an entry in env.metrics."
            )
        return rows.score(row, keys)

    def _log_metrics(self, dispatch: _Dispatch) -> None:
        """Waits for a dispatch and writes its rows. Raises at the first NaN, so that it is never saved."""
        count, log_every = dispatch.last - dispatch.first, self._config.logging.every_iterations or 1
        metrics = rows.HostMetrics(self._columns, dispatch.metrics, count)
        began, self._read_at = max(self._read_at, dispatch.sent_at), time.monotonic()
        seconds_each = max((dispatch.done_at or self._read_at) - began, 1e-6) / count
        self._scheduler.observe(count, seconds_each * count)
        for index in range(metrics.num_valid):
            iteration = dispatch.first + index + 1
            if iteration % log_every == 0 or iteration == self._scheduler.last:
                row = {"step": self._timeline.step(iteration), "iteration": iteration, **metrics.row(index)}
                row["elapsed_seconds"] = self._elapsed(began + seconds_each * (index + 1))
                row["steps_per_second"] = round(self._timeline.batch / seconds_each, 1)
                self._outputs.log_metrics(row)
                self._announce_lesson(row)
                self._progress.note(json_safe(row))
        if metrics.num_valid < count:
            raise metrics.error(self._timeline.step(dispatch.first + metrics.num_valid + 1))
        self._progress.update(self._timeline.step(dispatch.last))

    def _announce_lesson(self, row: Mapping[str, Any]) -> None:
        if (lesson := row.get("lesson")) != self._lesson and lesson is not None:
            self._lesson, lessons = lesson, self._config.curriculum
            name = lessons[min(lesson, len(lessons) - 1)].name
            info(f"At step {row['step']:,} it is in lesson {lesson}{f', {name}' if name else ''}.")

    def _save(self, outcome: Mapping[str, Any], snapshot: Snapshot, only_if_best: bool) -> bool:
        return self._outputs.writer.offer(
            PendingCheckpoint({**outcome, **self._record}, snapshot, only_if_best)
        )

    def _elapsed(self, at: float) -> float:
        return round(self._earlier_seconds + at - self._began, 4)

    def _seconds_to_save(self) -> float:
        """Estimates how long it would take to have saved and exited."""
        saving = self._outputs.seconds_to_close() or self._scheduler.state_bytes / _SLOW_DISK
        return 2 * saving + _EXIT_SECONDS

    def _try(self, evaluate: Callable[[], Evaluation | None]) -> Evaluation | None:
        try:
            return evaluate()
        except Exception as error:  # such as a host env's: training's own state is intact
            self.callbacks.fail(error)
            return None
