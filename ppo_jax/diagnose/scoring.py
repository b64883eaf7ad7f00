"""Scores how far recorded observations have shifted from those of training."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ppo_jax.diagnose import dynamics
from ppo_jax.diagnose.dynamics import DynamicsRelation
from ppo_jax.export.statistics import Statistics

_MAX_STEPS = 1500
_ALLOWED_VIOLATIONS = 0.3  # a share of the transitions, since jumps and the ends of episodes are violations
_ALLOWED_OUT_OF_RANGE = 0.03  # a share of one feature's values
_ALL = slice(None)

Columns = np.ndarray | slice  # indices of features


@dataclass(frozen=True)
class Transitions:
    """Pairs of successive observations."""

    before: np.ndarray  # [steps, features]
    after: np.ndarray  # [steps, features]
    time_factor: float = 1.0  # how many times longer a step is assumed to be than in training

    @classmethod
    def sample(cls, table: np.ndarray) -> "Transitions":
        """Returns a fixed sample of the transitions in `[observations, features]`, in order of time."""
        rows = np.sort(np.random.default_rng(0).permutation(len(table) - 1)[:_MAX_STEPS])
        return cls(table[rows], table[rows + 1])

    def transform(self, order: Columns = _ALL, factor: object = 1.0, shift: object = 0.0) -> "Transitions":
        """Returns a copy whose features are reordered, then scaled, then shifted."""
        before, after = (x[:, order] * factor + shift for x in (self.before, self.after))
        return replace(self, before=before, after=after)


class ShiftScorer:
    """Checks transitions against the statistics of training that a model carries.

    There are three kinds of check: a feature's range, its rate of change, and a dynamics relation. Each check
    concerns some features, and scores 0 if it passes and up to 1 if it fails.

    Args:
        bounds: `[2, features]`, the low and high bounds of the observation space.
    """

    def __init__(self, statistics: Statistics, bounds: np.ndarray) -> None:
        self.statistics = stats = statistics
        # The normalizer has seen the whole run, including the states that an untrained agent ends up in.
        normalized, spread = stats.normalizer_std > 0, 4 * stats.normalizer_std
        low = np.minimum(stats.low, np.where(normalized, stats.normalizer_mean - spread, stats.low))
        high = np.maximum(stats.high, np.where(normalized, stats.normalizer_mean + spread, stats.high))
        margin = 0.25 * (high - low) + 1e-4 * (np.abs(low) + np.abs(high)) + 1e-9
        in_bounds = (bounds[0] <= stats.low) & (stats.high <= bounds[1])  # some envs leave their own space
        self._low = np.where(in_bounds, np.maximum(low - margin, bounds[0] - 0.01 * margin), low - margin)
        self._high = np.where(in_bounds, np.minimum(high + margin, bounds[1] + 0.01 * margin), high + margin)
        self._rms = np.hypot(stats.mean, stats.std)

        # Products of features mean most around their natural 0, unless that lies far outside their range.
        self._num_sampled = num_sampled = stats.before.shape[1]
        self._centre = np.where(np.abs(stats.mean) > 10 * stats.std, stats.mean, 0)[:num_sampled]
        self._scale = np.where(stats.std > 0, stats.std, 1)[:num_sampled]
        self.relations = dynamics.fit_relations(self._rescale(stats.before), self._rescale(stats.after))
        related = set().union(*(relation.features for relation in self.relations))
        self._in_no_relation = np.array([i not in related for i in range(len(stats.mean))], bool)

    def _rescale(self, table: np.ndarray) -> np.ndarray:
        return (table[:, : self._num_sampled] - self._centre) / self._scale

    def share_out_of_range(self, table: np.ndarray, features: Columns = _ALL) -> np.ndarray:
        """Returns each feature's share of values that are out of range, or fractional where none was."""
        stats, x = self.statistics, table[:, features]
        fractional = (stats.whole & (stats.std > 0))[features] & (np.abs(x - np.rint(x)) > 1e-3)
        return ((x < self._low[features]) | (x > self._high[features]) | fractional).mean(0)

    def range_scores(self, transitions: Transitions, features: Columns = _ALL) -> np.ndarray:
        """Scores each feature for being often out of range, or always far smaller than in training."""
        x, share = transitions.before[:, features], self.share_out_of_range(transitions.before, features)
        too_small = np.abs(x).max(0) < 0.02 * self._rms[features]
        too_small &= (x.std(0) > 0) & self._in_no_relation[features]
        out_of_range = np.where(share > _ALLOWED_OUT_OF_RANGE, np.minimum(0.3 + 2 * share, 1), 0)
        return np.where(too_small, 1.0, out_of_range)

    def rate_scores(self, transitions: Transitions, features: Columns = _ALL) -> np.ndarray:
        """Scores each feature that no relation covers for often changing faster than in training."""
        limit = 1.5 * self.statistics.change[features]
        change = transitions.after[:, features] - transitions.before[:, features]
        share = (np.abs(change) / transitions.time_factor > limit).mean(0)
        return np.where(
            (share > _ALLOWED_VIOLATIONS) & (limit > 0) & self._in_no_relation[features], share, 0
        )

    def relation_scores(self, transitions: Transitions, relations: list[DynamicsRelation]) -> np.ndarray:
        """Scores each of these relations for being often violated."""
        return self._check_relations(transitions, relations)[0]

    def _check_relations(
        self, transitions: Transitions, relations: list[DynamicsRelation]
    ) -> tuple[np.ndarray, float]:
        """Returns each relation's score, and the sum of their mean residuals."""
        scores, total_residual = np.zeros(len(relations)), 0.0
        if not relations:
            return scores, total_residual
        before, after = self._rescale(transitions.before), self._rescale(transitions.after)
        views = dynamics.stack_views(before, after, transitions.time_factor)
        for i, relation in enumerate(relations):
            residual = relation.residual(views)
            if len(residual) >= dynamics.MIN_STEPS:
                scores[i] = max((residual > 1).mean() - _ALLOWED_VIOLATIONS, 0) / (1 - _ALLOWED_VIOLATIONS)
                total_residual += np.minimum(residual, 1).mean()
            else:
                # Shrinking the observations until a relation cannot be tested must not count as a better fit.
                total_residual += 1
        return scores, total_residual

    def score(self, transitions: Transitions, features: Collection[int] | None = None) -> float:
        """Returns the sum of the checks that concern these features, or all features. Lower is better.

        Small terms for the residuals and the features' magnitudes tell a good fit from a perfect one, so that
        repairs which pass the same checks can be ranked.
        """
        columns = _ALL if features is None else np.array(sorted(features))
        relations = [r for r in self.relations if features is None or r.features & set(features)]
        relation_scores, total_residual = self._check_relations(transitions, relations)
        rms = np.sqrt(np.square(transitions.before[:, columns]).mean(0))
        rms_mismatch = np.minimum(np.abs(np.log((rms + 1e-12) / (self._rms[columns] + 1e-12))), 10).sum()
        per_feature = (
            self.range_scores(transitions, columns).sum() + self.rate_scores(transitions, columns).sum()
        )
        return float(per_feature + relation_scores.sum() + 0.1 * total_residual + 0.003 * rms_mismatch)

    def feature_scores(self, transitions: Transitions) -> np.ndarray:
        """Returns, for each feature, the sum of the checks that concern it."""
        scores = self.range_scores(transitions) + self.rate_scores(transitions)
        for relation, score in zip(
            self.relations, self.relation_scores(transitions, self.relations), strict=True
        ):
            scores[sorted(relation.features)] += score
        return scores

    def failures(self, transitions: Transitions) -> float:
        """Returns the sum of all checks. Unlike `score`, it is 0 if they all pass."""
        per_feature = self.range_scores(transitions) + self.rate_scores(transitions)
        return float(per_feature.sum() + self.relation_scores(transitions, self.relations).sum())
