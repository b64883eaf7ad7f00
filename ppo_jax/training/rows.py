"""Turns the device's metrics and evaluations into rows of the logs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_jax.algo import space_check
from ppo_jax.algo.metrics import FAULT_COUNTS, FAULT_PREFIX, NAN_COLUMN, RUN_METRICS, Metrics
from ppo_jax.config.schema import Config
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.errors import TrainingError
from ppo_jax.run.callbacks import CALLBACK_PREFIX
from ppo_jax.run.logs import Row
from ppo_jax.spaces import Arrays

_COUNTS = ("episodes", "lesson")


def prefixed(by_behavior: Mapping[str, Mapping[str, Any]]) -> Row:
    several = len(by_behavior) > 1
    return {
        f"{name}/{key}" if several else key: x for name, row in by_behavior.items() for key, x in row.items()
    }


class HostMetrics:
    """The metrics of a dispatch, fetched from the device. Creating them waits for it.

    Attributes:
        num_valid: How many of its iterations came before any observation outside its space.
        fault_counts: See `FAULT_COUNTS`.
    """

    def __init__(self, columns: Mapping[str, Sequence[str]], metrics: Metrics, iterations: int) -> None:
        self._columns = columns
        self._by_behavior = {name: np.asarray(metrics[name])[:iterations] for name in columns}
        self.fault_counts = np.asarray(metrics[FAULT_COUNTS])
        others = {key: x for key, x in metrics.items() if key not in (*columns, FAULT_COUNTS)}
        self._of_fault = {key: others.pop(key) for key in list(others) if key.startswith(FAULT_PREFIX)}
        misfits = {key: others.pop(key) for key in list(others) if key.startswith(space_check.PREFIX)}
        self._of_host_env = {key: np.asarray(x) for key, x in others.items()}
        self._of_run = self._by_behavior.pop(RUN_METRICS, None)
        self._outside = {
            (name, key.removeprefix(space_check.PREFIX)): column
            for name, table in self._by_behavior.items()
            for key, column in zip(columns[name], table.T, strict=True)
            if key.startswith(space_check.PREFIX)
        }
        for key, column in misfits.items():  # whose key names any behavior itself
            self._outside["", key.removeprefix(space_check.PREFIX)] = np.asarray(column)[:iterations]
        is_invalid = np.any([np.zeros(iterations), *map(np.isfinite, self._outside.values())], axis=0)
        self.num_valid = int(is_invalid.argmax()) if is_invalid.any() else iterations

    def row(self, index: int) -> Row:
        """Returns the logged values of one of the dispatch's iterations."""

        def values(name: str, table: np.ndarray) -> Row:
            # Through text, so that a float32 is logged with its own digits and no more.
            pairs = zip(self._columns[name], table[index], strict=True)
            return {
                key: int(x) if key in _COUNTS else float(str(x))
                for key, x in pairs
                if not key.startswith((NAN_COLUMN, space_check.PREFIX))
            }

        by_behavior = {name: values(name, table) for name, table in self._by_behavior.items()}
        for path, column in self._of_host_env.items():
            name, _, key = path.partition("/")
            by_behavior[name][key] = float(column[index])
        row = prefixed(by_behavior)
        return row if self._of_run is None else row | values(RUN_METRICS, self._of_run)

    def undone(self, index: int) -> tuple[str | None, int]:
        """Returns the lowest NaN code of an iteration, or 0, and its behavior if there are several."""
        codes = {name: int(table[index, 0]) for name, table in self._by_behavior.items() if table[index, 0]}
        name = min(codes, key=codes.__getitem__, default="")
        return name if len(self._by_behavior) > 1 else None, codes.get(name, 0)

    def first_fault(self) -> Arrays:
        """Fetches the arrays of the dispatch's first fault."""
        return {key.removeprefix(FAULT_PREFIX): np.asarray(x) for key, x in self._of_fault.items()}

    def error(self, step: int) -> TrainingError:
        """Returns the error for the first iteration that is not valid, which ends at `step`."""
        values = {key: column[self.num_valid] for key, column in self._outside.items()}
        (name, leaf), value = next(entry for entry in values.items() if np.isfinite(entry[1]))
        whose = f" for behavior {name}" if name and len(self._by_behavior) > 1 else ""
        return TrainingError(
            f"The env gave {leaf} = {value:.0f}{whose}, outside its space, in the iteration that ends at "
            f"step {step:,}. Correct the value or the space: `ppo-jax check` shows where it arises."
        )


def evaluation_row(played: Mapping[str, EpisodeStats]) -> Row:
    """Returns an evaluation's figures, by their keys in the logs."""
    return prefixed({name: episodes.summary() for name, episodes in played.items()})


def scored_behaviors(config: Config, behaviors: Collection[str]) -> list[str]:
    """Returns the behaviors that an evaluation's score is about: `eval.behavior`, or all that learn."""
    if config.eval.behavior:
        return [config.eval.behavior]
    return [name for name in behaviors if not config.behavior(name).frozen]


def score_keys(config: Config, behaviors: Collection[str]) -> list[str]:
    """Returns the keys of an evaluation's row whose mean is the score."""
    metric = config.eval.metric
    if len(behaviors) == 1 or metric.startswith(CALLBACK_PREFIX):
        return [metric]
    return [f"{name}/{metric}" for name in scored_behaviors(config, behaviors)]


def score(row: Row, keys: Sequence[str]) -> float | None:
    """Returns the mean of those `keys` that a row has. It is None if there are none, and in place of NaN."""
    values = [row[key] for key in keys if key in row]
    mean = sum(values) / len(values) if values else math.nan
    return mean if math.isfinite(mean) else None
