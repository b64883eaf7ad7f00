"""The interquartile mean of normalized scores, with a stratified bootstrap (Agarwal et al. 2021)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 5000

Scores = Mapping[str, Sequence[float]]  # by task, one for each seed


class Estimate(NamedTuple):
    """A statistic, and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def interquartile_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the mean of the middle half, by weight, of `values` `[..., n]`. `weights` is `[n]`."""
    order = values.argsort(-1)
    shares = (weights / weights.sum())[order]
    ends = shares.cumsum(-1)
    inside = ends.clip(0.25, 0.75) - (ends - shares).clip(0.25, 0.75)
    return 2 * (inside * np.take_along_axis(values, order, -1)).sum(-1)


def _samples(scores: Scores, weights: Mapping[str, float], random: np.random.Generator) -> np.ndarray:
    """Returns the statistic of the scores themselves, and then of each resampling of every task's seeds."""
    drawn = [np.vstack([x, random.choice(x, (RESAMPLES, len(x)))]) for x in scores.values()]
    each = [np.full(len(x), weights[task] / len(x)) for task, x in scores.items()]
    return interquartile_mean(np.hstack(drawn), np.hstack(each))


def _estimate(samples: np.ndarray) -> Estimate:
    return Estimate(float(samples[0]), *map(float, np.percentile(samples[1:], [2.5, 97.5])))


def overall(scores: Scores, weights: Mapping[str, float]) -> Estimate:
    """Returns the interquartile mean over all runs. A task's weight is shared among its seeds."""
    return _estimate(_samples(scores, weights, np.random.default_rng(0)))


def difference(scores: Scores, others: Scores, weights: Mapping[str, float]) -> Estimate:
    """Returns how far `overall` is above that of `others`, which has the same tasks."""
    random = np.random.default_rng(0)
    return _estimate(_samples(scores, weights, random) - _samples(others, weights, random))


def mean(scores: Sequence[float]) -> Estimate:
    """Returns one task's mean over its seeds."""
    drawn = np.random.default_rng(0).choice(scores, (RESAMPLES, len(scores)))
    return _estimate(np.vstack([scores, drawn]).mean(1))
