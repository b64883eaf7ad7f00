"""Reads the curves of one metric from run directories, and groups them by settings."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax.errors import UsageError, suggest
from ppo_jax.run import index
from ppo_jax.run.directory import RECORD, RunDirectory
from ppo_jax.run.logs import EVALUATIONS, METRICS, Row, sample_rows
from ppo_jax.utils.console import warn


@dataclass(frozen=True)
class Curve:
    """One metric of one run. x is env steps, or seconds of training."""

    training: np.ndarray  # [rows, 2]: x, value
    evaluations: np.ndarray  # [evaluations, 2]
    restarts: list[float]  # x
    best: tuple[float, float] | None  # x and value at the best checkpoint
    lessons: Sequence[tuple[float, str]] = ()  # the x at which each but the first starts, and its name


@dataclass(frozen=True)
class Group:
    """The curves of runs that differ only in their seed. Often there is just one."""

    label: str
    curves: list[Curve]

    def band(self) -> np.ndarray:
        """Returns [points, 4]: x, and the mean, lowest and highest value over the seeds.

        It covers only the x where all seeds have values, since a mean over whichever seeds are left would
        jump each time that one ends.
        """
        lines = [curve.training for curve in self.curves if len(curve.training)]
        if not lines:
            return np.empty((0, 4))
        x = np.unique(np.concatenate([line[:, 0] for line in lines]))
        x = x[(x >= max(line[0, 0] for line in lines)) & (x <= min(line[-1, 0] for line in lines))]
        values = np.stack([np.interp(x, *line.T) for line in lines])  # [seeds, points]
        return np.stack([x, values.mean(0), values.min(0), values.max(0)], axis=1)


class _Run:
    """The settings and the logs of one run."""

    def __init__(self, path: Path) -> None:
        self.directory = RunDirectory.open(path)
        self.path = Path(os.path.abspath(path))
        self.settings = self.directory.config().model_dump()
        self.seed = self.settings.pop("seed")
        self.metrics = sample_rows(self.directory.path / METRICS)
        self.evaluations = sample_rows(self.directory.path / EVALUATIONS)
        rows = (*self.metrics, *self.evaluations)
        self.keys = {key for row in rows for key, value in row.items() if isinstance(value, int | float)}

    def keys_for(self, metric: str) -> list[str]:
        """Returns the metric's own key, or else its key for every behavior."""
        return [metric] if metric in self.keys else sorted(k for k in self.keys if k.endswith(f"/{metric}"))

    def curve(self, key: str, x: str) -> Curve:
        training, evaluations = _points(self.metrics, x, key), _points(self.evaluations, x, key)
        best = None
        if checkpoint := index.best(self.directory.checkpoints()):
            scored = _points([row for row in self.evaluations if row["step"] == checkpoint.step], x, key)
            if len(scored):
                best = scored[0, 0], scored[0, 1]
            elif len(training):  # evaluations do not measure this metric, so the mark sits on the line
                best_x = float(np.interp(checkpoint.step, *_points(self.metrics, "step", x).T))
                best = best_x, float(np.interp(best_x, *training.T))
        restarts = [getattr(restart, x) for restart in self.directory.record.restarts]
        names = {number: lesson["name"] for number, lesson in enumerate(self.settings["curriculum"])}
        lessons = [
            (previous[x], names.get(row["lesson"]) or f"lesson {row['lesson']}")
            for previous, row in itertools.pairwise(self.metrics)
            if row.get("lesson") != previous.get("lesson")
        ]
        return Curve(training, evaluations, restarts, best, lessons)


def read_curves(paths: Sequence[Path], metric: str, by_time: bool) -> list[Group]:
    """Returns the curves of `metric`, with a group for each set of settings and each behavior."""
    # A sweep's directory stands for its runs.
    paths = [run_path for path in paths for run_path in _sweep_runs(path) or [path]]
    distinct_paths = {os.path.realpath(path): path for path in paths}.values()
    runs = [_Run(path) for path in distinct_paths]
    if not any(run.keys for run in runs):
        raise UsageError(f"{', '.join(map(str, paths))}: nothing is logged yet. Let it train for longer.")
    if not any(run.keys_for(metric) for run in runs):
        known = sorted({key for run in runs for key in run.keys})
        if any(metric in row for run in runs for row in run.metrics):
            raise UsageError(f"{metric} has no value yet. Train for longer, or choose another --metric.")
        raise UsageError(f"no run has logged {metric}. {suggest(metric, known)}")
    for run in runs:
        if not run.keys_for(metric):
            warn(f"{run.path} has no {metric} yet, and is left out.")
    runs = [run for run in runs if run.keys_for(metric)]

    names = dict(zip(runs, _short_names([run.path for run in runs]), strict=True))
    x = "elapsed_seconds" if by_time else "step"
    groups = []
    for seeds in _group_seeds(runs):
        for key in sorted({key for run in seeds for key in run.keys_for(metric)}):
            runs_with_key = [run for run in seeds if key in run.keys]
            label = _group_label([names[run] for run in runs_with_key])
            label += "" if key == metric else f": {key.removesuffix(f'/{metric}')}"
            groups.append(Group(label, [run.curve(key, x) for run in runs_with_key]))
    return groups


def _sweep_runs(path: Path) -> list[Path]:
    return sorted(record.parent for record in path.glob(f"*seed-*/{RECORD}"))


def _points(rows: Sequence[Row], x: str, y: str) -> np.ndarray:
    """Returns [points, 2]: the values of the keys `x` and `y`, from the rows that have both."""
    pairs: list[Any] = [(row.get(x), row.get(y)) for row in rows]
    return np.array([p for p in pairs if all(isinstance(v, int | float) for v in p)], float).reshape(-1, 2)


def _group_seeds(runs: Sequence[_Run]) -> list[list[_Run]]:
    """Groups runs that differ only in their seed.

    A copy or a branch of a run has the same seed. It is not another sample, and gets its own group.
    """
    groups: list[list[_Run]] = []
    for run in runs:
        for group in groups:
            if all(other.settings == run.settings and other.seed != run.seed for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Returns the directories' names, with as many parents as it takes to tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [str(Path(*path.parts[-depth:])) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _group_label(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
