"""Reads any one metric of a run's logs as two curves: of training and of evaluations."""

import contextlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.run.logs import EVALUATIONS, METRICS, Row, sample_rows

RETURN = "episode_return"
_POINTS = 400
_NOT_METRICS = ("step", "iteration")


class CurveChoice(NamedTuple):
    """Says which curve is wanted."""

    behavior: str | None = None
    behaviors: tuple[str, ...] = ()  # all of the run's
    metric: str = RETURN

    def metric_of(self, key: str) -> str | None:
        """Returns a key of the logs without the behavior's prefix, or None if it is another behavior's."""
        owner, _, metric = key.partition("/")
        if len(self.behaviors) < 2 or owner not in self.behaviors or not metric:
            return key
        return metric if owner == self.behavior else None


class CurveReader:
    """Reads the logs again only if they or the choice have changed."""

    def __init__(self, run: Path) -> None:
        self._logs = {"training": run / METRICS, "evaluation": run / EVALUATIONS}
        self._cached: tuple[Any, dict[str, Any]] = (None, {})

    def read(self, choice: CurveChoice) -> dict[str, Any]:
        """Returns the JSON of /api/curve. Training's points are averaged down to a few hundred."""
        version = choice, [modified_ns(path) for path in self._logs.values()]
        if version != self._cached[0]:
            rows = {name: sample_rows(path) if modified_ns(path) else [] for name, path in self._logs.items()}
            logged = {key: None for log in rows.values() for row in log[-1:] for key in row}
            keys = {
                name: key for key in logged if (name := choice.metric_of(key)) and name not in _NOT_METRICS
            }
            curve = {name: _points(log, keys.get(choice.metric)) for name, log in rows.items()}
            self._cached = (
                version,
                curve
                | {"metric": choice.metric, "metrics": list(keys), "lessons": _lessons(rows["training"])},
            )
        return self._cached[1]


def _points(rows: list[Row], key: str | None) -> list[list[float]]:
    points = np.array([(row["step"], row[key]) for row in rows if key and row.get(key) is not None], float)
    parts = np.array_split(points, min(len(points), _POINTS)) if len(points) else []
    return [part.mean(0).tolist() for part in parts]


def _lessons(rows: list[Row]) -> list[list[int]]:
    """Returns the step of the first row of each lesson, and the lesson."""
    by_lesson = itertools.groupby(rows, lambda row: row.get("lesson"))
    return [[next(group)["step"], lesson] for lesson, group in by_lesson if lesson is not None]


def modified_ns(path: Path) -> int | None:
    """Returns when a file was last written, or None if it is not there."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return None
