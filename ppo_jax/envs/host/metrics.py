"""Reads the metrics in a host env's `info`, and reduces them over each episode.

That happens where the env steps, and by name, since a metric may first appear at any time. It needs no place
in a checkpoint: replaying an episode brings its metrics back too.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.metrics import SUCCESS, Reductions, defaults_to_zero, reduction_of
from ppo_jax.spaces import AGENT

NESTED = "metrics"  # the key of `info` whose entries are all metrics
# In a joint agent's `info`, for each agent that acted: its behavior, index and info, and whether it has left.
AGENT_INFOS = "ppo_jax.agent_infos"


class EpisodeMetrics(NamedTuple):
    """The metrics that one agent gave in an episode that has ended."""

    row: int  # of its env in the batch
    behavior: str
    agent: int  # its index among the behavior's agents in that env
    values: dict[str, float]


class Statistic(NamedTuple):
    """A number that a game reports, and that belongs to no episode."""

    name: str
    value: float
    reduction: str  # over a row of the logs: "mean", "last" or "sum"


class Statistics:
    """Holds what a game has reported, until it is cleared."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # a total, and what to divide it by

    def add(self, statistics: Sequence[Statistic]) -> None:
        for name, value, reduction in statistics:
            total, count = (0.0, 0) if reduction == "last" else self._totals.get(name, (0.0, 0))
            self._totals[name] = total + value, count + 1 if reduction == "mean" else 1

    def values(self) -> dict[str, float]:
        """Returns the value of each that was ever reported, or NaN if it has not been since `clear`."""
        return {name: total / count if count else math.nan for name, (total, count) in self._totals.items()}

    def clear(self) -> None:
        self._totals = dict.fromkeys(self._totals, (0.0, 0))


class MetricReport(NamedTuple):
    """What a `MetricRecorder` has found since it was last asked."""

    episodes: Sequence[EpisodeMetrics] = ()
    warnings: Sequence[str] = ()


class MetricRecorder:
    """Follows the metrics of the running episodes of some envs.

    Args:
        declared: The setting `env.metrics`.
        behavior: That of an env with a single agent.

    Attributes:
        running: By row, by behavior and agent, and by name: a metric's total, and its number of values.
            A single agent has no entry until it gives a metric.
        has_report: Whether `take_report` would return anything.
    """

    def __init__(self, declared: Reductions, behavior: str = AGENT) -> None:
        self.declared, self._behavior, self.has_report = declared, behavior, False
        self.running: dict[int, dict[tuple[str, int], dict[str, tuple[float, int]]]] = {}
        self._episodes: list[EpisodeMetrics] = []
        self._warnings: list[str] = []
        self._warned_of: set[str] = set()

    def add(self, row: int, info: Any) -> None:
        """Adds the `info` of a step. Raises `EnvApiError` if a declared metric is not a number."""
        if not isinstance(info, Mapping):
            return
        for behavior, agent, agent_info, has_left in info.get(
            AGENT_INFOS, [(self._behavior, 0, info, False)]
        ):
            values = self._read(agent_info) if agent_info and isinstance(agent_info, Mapping) else {}
            if not (values or AGENT_INFOS in info):
                continue
            totals = self.running.setdefault(row, {}).setdefault((behavior, agent), {})
            for name, value in values.items():
                total, count = totals.get(name, (0.0, 0))
                # As `accumulate` does for arrays, which would take ten times as long.
                if (reduction := reduction_of(name, self.declared)) in ("sum", "mean"):
                    value += total
                elif reduction == "max" and count:
                    value = max(total, value)
                totals[name] = value, count + 1
            if has_left:
                self._end_agent(row, behavior, agent)

    def end(self, row: int) -> None:
        """Ends the episode of every agent of an env."""
        for behavior, agent in list(self.running.get(row, ())):
            self._end_agent(row, behavior, agent)

    def discard(self, row: int) -> None:
        """Forgets an env's running episode."""
        self.running.pop(row, None)

    def take_report(self) -> MetricReport:
        report = MetricReport(self._episodes, self._warnings)
        self._episodes, self._warnings, self.has_report = [], [], False
        return report

    def _end_agent(self, row: int, behavior: str, agent: int) -> None:
        values = {
            name: total / count if reduction_of(name, self.declared) == "mean" else total
            for name, (total, count) in self.running[row].pop((behavior, agent)).items()
        }
        self._episodes.append(EpisodeMetrics(row, behavior, agent, values))
        self.has_report = True

    def _read(self, info: Mapping[str, Any]) -> dict[str, float]:
        """Returns the metrics in one agent's `info`. None stands for no value."""
        given = {name: info[name] for name in (SUCCESS, *self.declared) if info.get(name) is not None}
        if isinstance(nested := info.get(NESTED), Mapping):
            given = {**nested, **given}
        elif nested is not None and NESTED not in self.declared:
            self._warn(NESTED, f'info["{NESTED}"] is not a dict of numbers by name, so it is not logged.')
        values = {}
        for name, value in given.items():
            number = as_number(value)
            if number is not None and math.isfinite(number):
                values[str(name)] = number
            elif number is None and value is not None and name in self.declared:
                raise EnvApiError(
                    f"gave {value!r:.200} for the metric {name}, which is not one number. Give a number or "
                    "a bool, or take it out of env.metrics"
                )
            elif value is not None:  # an env that no setting asks for metrics must go on training
                problem = "not one number" if number is None else "not finite"
                self._warn(
                    name,
                    f"The env gave the metric {name} a value that is {problem}. Such values are left out.",
                )
        return values

    def _warn(self, name: str, text: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            self._warnings.append(text)
            self.has_report = True


def as_number(value: Any) -> float | None:
    """Returns a number, a bool or an array of one as a float, and None for anything else."""
    if isinstance(value, float | int):
        return float(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # whatever numpy cannot make an array of
        if (array := np.asarray(value)).size == 1 and array.dtype.kind in "fiub":
            return float(array.item())
    return None


def total_and_count(
    name: str, episodes: Sequence[Mapping[str, float]], num_episodes: int, declared: Reductions
) -> tuple[float, int]:
    """Returns a metric's sum over some episodes, and how many of them its mean is over.

    Args:
        episodes: The `values` of those that gave any metric, out of `num_episodes`.
    """
    given = [values[name] for values in episodes if name in values]
    return sum(given), num_episodes if defaults_to_zero(name, declared) else len(given)
