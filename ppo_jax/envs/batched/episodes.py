"""This module follows the episodes of a batched env's agents, for training and for evaluation alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo_jax.envs.batched.base import Decisions, Endings, Statistic
from ppo_jax.envs.host.metrics import MetricRecorder
from ppo_jax.utils.console import warn


class Episodes(NamedTuple):
    """Episodes are those that one exchange ended. Every array is `[episodes]`."""

    rows: np.ndarray  # their places among the endings
    slots: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray  # in decisions


class EpisodeTracker:
    """An EpisodeTracker holds the return, the length and the memory of each agent of one behavior.

    Attributes:
        is_playing, memory, returns, lengths: By slot.
    """

    def __init__(self, max_agents: int, memory_size: int) -> None:
        self.is_playing = np.zeros(max_agents, bool)
        self.memory = np.zeros((max_agents, memory_size), np.float32)
        self.returns, self.lengths = np.zeros(max_agents), np.zeros(max_agents, np.int64)

    def end(self, endings: Endings) -> Episodes:
        """Takes an exchange's endings. That of an agent which never decided is no episode."""
        self.returns[endings.slots] += endings.reward
        self.memory[endings.slots] = 0
        is_over = self.is_playing[endings.slots]
        rows = np.flatnonzero(is_over if endings.lost_life is None else is_over & ~endings.lost_life)
        slots = endings.slots[rows]
        self.is_playing[slots] = False
        return Episodes(rows, slots, self.returns[slots], self.lengths[slots])

    def decide(self, decisions: Decisions) -> np.ndarray:
        """Takes an exchange's decisions, and returns the slots of those that begin an episode."""
        slots = decisions.slots
        beginning = slots[~self.is_playing[slots]]
        self.returns[slots] += decisions.reward
        self.returns[beginning], self.lengths[beginning], self.is_playing[beginning] = 0, 0, True
        self.lengths[slots] += 1
        return beginning


class Statistics:
    """Statistics hold what a game has reported, until they are taken."""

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


def end_metrics(recorder: MetricRecorder, rows: np.ndarray) -> list[dict[str, float]]:
    """Ends the episodes in some rows of a recorder, and returns the metrics of each."""
    if not (recorder.running or recorder.has_report):
        return [{}] * len(rows)
    for row in rows.tolist():
        recorder.end(row)
    report = recorder.take_report()
    for warning in report.warnings:
        warn(warning)
    by_row = {episode.row: episode.values for episode in report.episodes}
    return [by_row.get(row, {}) for row in rows.tolist()]
