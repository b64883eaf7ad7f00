"""Turns the results of a run's dispatches into its logs, its progress display and its scores."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ppo_jax.config.schema import Config
from ppo_jax.errors import suggest
from ppo_jax.loggers.progress import Progress
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import CheckpointRecord, Record
from ppo_jax.run.scoring import EarlyStopping, Score
from ppo_jax.run.timeline import Timeline
from ppo_jax.training import rows
from ppo_jax.training.faults import FaultLog
from ppo_jax.training.limits import Clock
from ppo_jax.training.selection import Verdict, first_ways
from ppo_jax.training.writers import Writers
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.json import json_safe


class Outcome(NamedTuple):
    """Where a run stands after an iteration: what a checkpoint adds to the run's record."""

    step: int
    iteration: int
    elapsed_seconds: float
    score: float | None
    standing: EarlyStopping
    evaluation_due: bool
    env_faults: int
    undone_updates: int
    sample: dict[str, bool]
    is_provisional: bool = False
    test: Score | None = None
    behavior_tests: Mapping[str, Score] = {}

    def checkpoint_record(self, run: Record) -> CheckpointRecord:
        keys = self._asdict()
        if not self.evaluation_due:
            del keys["evaluation_due"]
        return CheckpointRecord(**run.shared(), **keys)


class Reporter(contextlib.ExitStack):
    """Logs one run's rows, shows its progress until it is closed, and follows its stopping rules.

    Args:
        start: The checkpoint that the run continues from.
        last: The run's last iteration.

    Attributes:
        has_met_a_rule: Whether an evaluation has finished the run.
        standing: After the last evaluation that was logged.
    """

    def __init__(
        self,
        writers: Writers,
        faults: FaultLog,
        config: Config,
        behaviors: Sequence[str],
        start: Checkpoint | None,
        last: int,
        clock: Clock,
    ) -> None:
        super().__init__()
        self._writers, self._config, self._last = writers, config, last
        self.faults = faults
        self._timeline = Timeline.of(config, start)
        self._time_zero = clock() - (start.record.elapsed_seconds if start else 0.0)
        self.standing = start.record.standing_under(config.eval) if start else EarlyStopping()
        self._sample = first_ways(config, behaviors, start)
        self.has_met_a_rule = False
        self._lesson: int | None = None
        self._has_warned_of_score = self._has_warned_of_faults = False
        progress = Progress(self._timeline.step(last), start.step if start else 0, clock)
        self._progress = self.enter_context(progress)

    def log_metrics(
        self, metrics: rows.HostMetrics, first: int, count: int, began: float, seconds: float
    ) -> None:
        """Logs the `count` iterations after `first`. It raises if their state must not be saved."""
        timeline, log_every = self._timeline, self._config.logging.every_iterations or 1
        for index in range(metrics.num_valid):
            iteration = first + index + 1
            self.faults.add(metrics, index, iteration)
            if iteration % log_every == 0 or iteration == self._last:
                row = {"step": timeline.step(iteration), "iteration": iteration, **metrics.row(index)}
                row |= self.faults.row()
                row["elapsed_seconds"] = self._elapsed(began + seconds * (index + 1) / count)
                row["steps_per_second"] = round(timeline.batch * count / seconds, 1)
                self._writers.log_metrics(row)
                self._announce_lesson(row)
                self._progress.note(json_safe(row))
        if metrics.num_valid < count:
            raise metrics.error(timeline.step(first + metrics.num_valid + 1))
        self._progress.update(timeline.step(first + count))

    def outcome(self, iteration: int, at: float, verdict: Verdict | None, was_due: bool) -> Outcome:
        """Logs any evaluation of an iteration. One that `was_due` and is missing is left for a rerun."""
        config, step, elapsed, score = self._config, self._timeline.step(iteration), self._elapsed(at), None
        if verdict:
            row = {"step": step, "iteration": iteration, **verdict.figures, "elapsed_seconds": elapsed}
            logged = self._score(self._writers.log_evaluation(row), rows.score_keys(config, verdict.played))
            self._warn_of_faults(verdict.faulted, step)
            score = verdict.score if verdict.standing else logged
            self.standing = verdict.standing or self.standing.after(score, config.eval)
            self.has_met_a_rule = self.standing.stop_reason(config.eval) is not None
            self._sample = verdict.sample or self._sample
        score, is_due = score if config.checkpoint.keep_best else None, was_due and not verdict
        outcome = Outcome(
            step, iteration, elapsed, score, self.standing, is_due, sample=self._sample, **self.faults.row()
        )
        if not verdict:
            return outcome
        return outcome._replace(
            is_provisional=verdict.is_provisional, test=verdict.test, behavior_tests=verdict.behavior_tests
        )

    def _warn_of_faults(self, count: int, step: int) -> None:
        if count and not self._has_warned_of_faults:
            self._has_warned_of_faults = True
            warn(
                f"The evaluation of step {step:,} leaves out {count:,} of its episodes, for a fault of the "
                "env. eval.jsonl counts such episodes as episodes_faulted."
            )

    def _score(self, row: rows.Row, keys: Sequence[str]) -> float | None:
        if not (self._has_warned_of_score or any(key in row for key in keys)):
            self._has_warned_of_score = True
            warn(
                f"The evaluation of step {row['step']:,} has no {keys[0]}, so eval.metric gives it no score. "
                f"{suggest(keys[0], row)} A key of a host env's info needs an entry in env.metrics."
            )
        return rows.score(row, keys)

    def _announce_lesson(self, row: rows.Row) -> None:
        if (lesson := row.get("lesson")) != self._lesson and lesson is not None:
            self._lesson, lessons = lesson, self._config.curriculum
            name = lessons[min(lesson, len(lessons) - 1)].name
            info(f"At step {row['step']:,} it is in lesson {lesson}{f', {name}' if name else ''}.")

    def _elapsed(self, at: float) -> float:
        return round(at - self._time_zero, 4)
