"""The training loop. It only dispatches, and reads each result while the next one runs."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ppo_jax.algo.metrics import Metrics
from ppo_jax.export.history import HistoryExporter
from ppo_jax.run import named_arrays
from ppo_jax.run.record import Timings
from ppo_jax.run.timeline import Timeline, final_step
from ppo_jax.run.writer import PendingCheckpoint
from ppo_jax.training import rows
from ppo_jax.training.champion import Champion
from ppo_jax.training.faults import FaultLog
from ppo_jax.training.group import RunGroup
from ppo_jax.training.programs.base import BehaviorAppeared, Snapshot, TrainingSetup, TrainProgram
from ppo_jax.training.report import Outcome, Reporter
from ppo_jax.training.run import Run
from ppo_jax.training.scheduler import DispatchScheduler, Due
from ppo_jax.training.selection import Judge, Verdict
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info, warn

_EXIT_SECONDS = 2.0  # kept in hand at a time limit, beside what saving is seen to take
_SLOW_DISK = 2e7  # bytes a second
_CHECK_SECONDS = 1.0  # between looks at whether the directory and its logs are still in place


def train_loop(program: TrainProgram, setup: TrainingSetup, group: RunGroup, began: float) -> None:
    """Advances a program, and ends each run of the group once it is finished, is stopped or has failed.

    Args:
        began: When this start began to prepare, on the runs' clock.

    Raises:
        BehaviorAppeared: With the last state handed to the checkpoint writer, and the run not ended.
    """
    clock, failures = group.runs[0].limits.clock, dict(group.failures)
    queues: dict[Run, DispatchQueue] = {}

    def all_must_stop() -> bool:
        return all(failures[run].error or queue.must_stop() for run, queue in list(queues.items()))

    def save_last_state(runs: Sequence[Run]) -> None:
        for run in runs:
            with failures[run]:
                queues.pop(run).finish(latest)

    with contextlib.ExitStack() as displays:
        latest = _Latest(program, all_must_stop)
        for run in failures:
            with failures[run]:
                queues[run] = DispatchQueue(run, group.runs.index(run), setup, latest, began)
                displays.push(queues[run].reporter)
        for run, queue in queues.items():
            with failures[run]:
                queue.make_up_evaluation(latest)
        if any(run.limits.stop_at_step == 0 and not run.newest for run in queues):
            with interrupts.interruptible(all_must_stop):
                first_states = _with_obs_samples(latest.snapshots(), program, list(setup.ppo.learners))
            for queue in queues.values():
                queue.keep_step_0(first_states)
        while queues:
            wanted = {run: 0 if failures[run].error else q.iterations_wanted() for run, q in queues.items()}
            if done := [run for run in queues if not wanted[run]]:
                save_last_state(done)  # all saves start before any is waited for
                for run in done:
                    group.end(run)
                continue
            iterations, sent_at = min(*wanted.values(), program.max_iterations), clock()
            try:
                with interrupts.interruptible(all_must_stop):
                    metrics = program.advance(iterations)
            except interrupts.Interrupted:  # in a host env's rollout, which a rerun plays again
                continue
            except BehaviorAppeared:
                save_last_state(list(queues))
                raise
            except Exception as error:  # such as a host env's: the state before it is intact, and is saved
                group.fail_all(error)
                continue
            latest = _Latest(program, all_must_stop)
            for run, queue in queues.items():
                with failures[run]:
                    queue.add(iterations, sent_at, metrics, latest)
            for run, queue in queues.items():
                with failures[run]:
                    queue.read(latest.asynchronous)


def _with_obs_samples(
    first_states: Sequence[Snapshot], program: TrainProgram, behaviors: Sequence[str]
) -> list[Snapshot]:
    """Adds the observations that verify a model to the states of step 0, from an iteration to be dropped."""
    program.advance(1)
    prefixes = tuple(map(named_arrays.obs_samples_prefix, behaviors))
    return [
        {**first, **{name: x for name, x in later.items() if name.startswith(prefixes)}}
        for first, later in zip(first_states, program.snapshot(), strict=True)
    ]


class _Latest:
    """The snapshot and the evaluation's rounds of a program's present state, each made once for all runs."""

    def __init__(self, program: TrainProgram, should_stop: interrupts.ShouldStop) -> None:
        self.snapshots = functools.cache(program.snapshot)
        self.evaluations, self.play = functools.cache(program.evaluate), program.play
        self.asynchronous, self.is_scored_by_training = program.asynchronous, program.is_scored_by_training
        self.should_stop = should_stop


@dataclass
class _Dispatch:
    """One call of `TrainProgram.advance`, as one run sees it."""

    first: int  # the run's iterations before it
    count: int
    sent_at: float
    metrics: Metrics
    due: Due
    verdict: Verdict | None = None  # None also if an evaluation was due, and failed or was cut short
    snapshot: Snapshot | None = None
    done_at: float | None = None  # if an evaluation came between that and its being read


class DispatchQueue:
    """One run's dispatches, from being sent to being logged and saved.

    Its methods raise. `finish` then still saves the last state, unless the failure has cost that its rows.

    Args:
        index: The run's place in the program.
    """

    def __init__(self, run: Run, index: int, setup: TrainingSetup, latest: _Latest, began: float) -> None:
        assert run.directory and run.writers
        self._run, self._index, self._writers, self._record = run, index, run.writers, run.directory.record
        config, start, clock = self._record.config(), run.newest, run.limits.clock
        prepare_seconds = clock() - began
        if not run.timings:  # callbacks are not told when the program is compiled again
            run.callbacks.call("on_start", run.directory.path, config, start.step if start else 0)
        self._config, self._behaviors = config, list(setup.ppo.learners)
        kept = run.writers.checkpoints.kept
        self._champion = Champion(setup, config, kept) if setup.plays_the_pool else None
        self._columns = setup.ppo.metric_columns()
        self._history = HistoryExporter(run.directory, setup.exporters, config.export.history)
        self._scheduler = DispatchScheduler(
            config,
            Timeline.of(config, start),
            start.record.iteration if start else 0,
            final_step(config, self._record.behaviors),
            run.limits.stop_at_step,
            self._history.count,
            sum(array.nbytes for array in latest.snapshots()[index].values()),
            now := clock(),
        )
        self._times = _Times(prepare_seconds, now, now, now, self._last_moment())
        self._unread: collections.deque[_Dispatch] = collections.deque()
        self._unsaved: tuple[Outcome, Snapshot | None] | None = None
        faults = FaultLog(run.directory.path, config, setup.env.info, start)
        self.reporter = Reporter(
            run.writers, faults, config, self._behaviors, start, self._scheduler.last, clock
        )

    def make_up_evaluation(self, latest: _Latest) -> None:
        """Plays any evaluation that was due when the run stopped, and gives its checkpoint the score."""
        if not ((start := self._run.newest) and start.record.owes_evaluation(self._record.config().eval)):
            return
        info(f"Making up the evaluation of step {start.step:,}.")
        if verdict := self._evaluate(latest):
            self._times.read_at = now = self._run.limits.clock()
            outcome = self.reporter.outcome(start.record.iteration, now, verdict, True)
            snapshot = latest.snapshots()[self._index]
            if self._history.has(start.step):  # its models lack what the evaluation has found
                self._add_to_history(outcome, snapshot)
            self._save(outcome, snapshot, only_if_best=False)
        elif self._run.stop.status == "time_limit":
            warn(
                "An evaluation does not fit in the time limit. Raise the limit, or lower eval.episodes "
                "and eval.confirm_episodes."
            )

    def keep_step_0(self, states: Sequence[Snapshot]) -> None:
        """Has `finish` save the state from before any training."""
        if not self._run.newest:
            self._unsaved = self.reporter.outcome(0, self._times.began, None, False), states[self._index]

    def iterations_wanted(self) -> int:
        """Returns the most iterations that the next dispatch may run, or 0 if the run is to stop."""
        return 0 if self._run.stop.status or self.reporter.has_met_a_rule else self._scheduler.next_count()

    def must_stop(self) -> bool:
        """Returns whether work that is under way is to be cut short. Any thread may call it."""
        if self._run.limits.clock() >= self._times.interrupt_at:
            self._run.stop.request("time_limit")
        return self._run.stop.status is not None

    def add(self, count: int, sent_at: float, metrics: Sequence[Metrics], latest: _Latest) -> None:
        """Queues a dispatch that has just been sent, and sends any snapshot and evaluation after it."""
        clock, scheduler, times = self._run.limits.clock, self._scheduler, self._times
        with self._saving_nothing_on_error():
            first, now = scheduler.iteration, clock()
            if first > scheduler.first and latest.asynchronous:
                times.longest_gap = max(times.longest_gap, now - times.read_at)
            backlog = self._writers.checkpoints.backlog() + sum(x.due.checkpoint for x in self._unread)
            due = scheduler.advance(count, now, backlog)
            self._unread.append(dispatch := _Dispatch(first, count, sent_at, metrics[self._index], due))
            if any(due):
                dispatch.snapshot = latest.snapshots()[self._index]
            if not due.evaluation:
                return
            self._read_until(1)  # so that the earlier dispatch is not timed with the evaluation
            is_valid = rows.HostMetrics(self._columns, dispatch.metrics, count).num_valid == count
            dispatch.done_at = clock()
        if is_valid and not self.reporter.has_met_a_rule:
            dispatch.verdict = self._evaluate(latest)

    def _evaluate(self, latest: _Latest) -> Verdict | None:
        """Judges the latest state, once all earlier evaluations are read. None if a stop has cut it short."""
        judge = Judge(
            self._config,
            self._behaviors,
            lambda which, sampled: latest.evaluations(which, sampled)[self._index],
            self.reporter.standing,
        )
        with contextlib.suppress(interrupts.Interrupted), interrupts.interruptible(latest.should_stop):
            is_last, champion = self._scheduler.iteration >= self._scheduler.last, self._champion
            if not champion:
                return judge.by_training() if latest.is_scored_by_training else judge.in_own_episodes(is_last)
            snapshot, play = latest.snapshots()[self._index], functools.partial(latest.play, self._index)
            if latest.is_scored_by_training:
                return judge.by_training(champion.rating(snapshot))
            verdict = judge.by_pool(lambda sampled: champion.challenge(snapshot, sampled, play), is_last)
            champion.consider(snapshot, verdict.sampled, verdict.score)
            return verdict
        return None

    def read(self, asynchronous: bool) -> None:
        """Waits for the dispatches, except that a quick one stays queued to keep the device busy."""
        times = self._times
        self._read_until(int(asynchronous and self._scheduler.queues_ahead()))
        if (now := self._run.limits.clock()) - times.checked_at > _CHECK_SECONDS:
            times.checked_at = now
            self._writers.check_directory()
        self._writers.poll()
        self.reporter.faults.check()
        times.interrupt_at = self._last_moment()
        dispatching = (1 + len(self._unread)) * self._scheduler.seconds_per_dispatch()
        if self._run.limits.clock() + 1.5 * dispatching >= times.interrupt_at:
            self._run.stop.request("time_limit")

    def finish(self, latest: _Latest) -> None:
        """Reads the remaining results, and hands the last state to the checkpoint writer."""
        try:
            self._read_until(0)
        finally:
            self.reporter.close()
            self._run.timings = Timings(
                prepare_seconds=round(self._times.prepare_seconds, 3),
                steps=self._scheduler.steps_taken(),
                train_seconds=round(self._times.read_at - self._times.began, 4),
                longest_gap_seconds=round(self._times.longest_gap, 4),
                checkpoints_put_off=self._scheduler.put_off,
            )
        if self._unsaved:
            outcome, snapshot = self._unsaved
            self._save(outcome, snapshot or latest.snapshots()[self._index], only_if_best=False)
        self.reporter.faults.check()

    @contextlib.contextmanager
    def _saving_nothing_on_error(self) -> Iterator[None]:
        """After divergence or a failure to log, the program's state is ahead of the logs for good."""
        try:
            yield
        except Exception:
            self._unread.clear()
            self._unsaved = None
            raise

    def _read_until(self, still_queued: int) -> None:
        with self._saving_nothing_on_error():
            while len(self._unread) > still_queued:
                dispatch = self._unread.popleft()
                if not self.reporter.has_met_a_rule:  # or else it was sent in vain
                    self._read(dispatch)

    def _read(self, dispatch: _Dispatch) -> None:
        first, count, due, snapshot = dispatch.first, dispatch.count, dispatch.due, dispatch.snapshot
        metrics = rows.HostMetrics(self._columns, dispatch.metrics, count)  # this waits for the device
        began = max(self._times.read_at, dispatch.sent_at)
        self._times.read_at = now = self._run.limits.clock()
        seconds = max((dispatch.done_at or now) - began, 1e-6)
        self._scheduler.observe(count, seconds)
        self.reporter.log_metrics(metrics, first, count, began, seconds)
        outcome = self.reporter.outcome(first + count, now, dispatch.verdict, due.evaluation)
        if snapshot and due.history:
            self._add_to_history(outcome, snapshot)
        may_save = due.checkpoint or due.evaluation
        is_saved = may_save and snapshot and self._save(outcome, snapshot, only_if_best=not due.checkpoint)
        self._unsaved = None if is_saved else (outcome, snapshot)

    def _add_to_history(self, outcome: Outcome, snapshot: Snapshot) -> None:
        self._writers.checkpoints.submit(self._history.job(outcome.checkpoint_record(self._record), snapshot))

    def _save(self, outcome: Outcome, snapshot: Snapshot, only_if_best: bool) -> bool:
        record = outcome.checkpoint_record(self._record)
        return self._writers.checkpoints.offer(PendingCheckpoint(record, snapshot, only_if_best))

    def _last_moment(self) -> float:
        """Estimates when to stop, so as to have saved and exited by the time limit."""
        saving = self._writers.seconds_to_close() or self._scheduler.state_bytes / _SLOW_DISK
        return self._run.limits.deadline - 2 * saving - _EXIT_SECONDS


@dataclass
class _Times:
    """What one run has measured and planned on the clock."""

    prepare_seconds: float
    began: float
    read_at: float  # when the last result arrived
    checked_at: float  # when the directory was last looked at
    interrupt_at: float  # when work is cut short for the time limit
    # The most seconds from a result's arrival to the next dispatch. The device is idle for that long only if
    # it exceeds the dispatch that is queued meanwhile.
    longest_gap: float = 0.0
