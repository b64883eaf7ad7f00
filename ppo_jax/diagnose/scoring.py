"""How badly observations fit what a model knows of its training."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ppo_jax.diagnose import dynamics
from ppo_jax.export.statistics import Statistics

_MAX_STEPS = 1500
_BROKEN_SHARE = 0.3  # of steps, which may break a law: jumps and the ends of episodes do
_OUTSIDE_SHARE = 0.03


@dataclass(frozen=True)
class Steps:
    """Pairs of successive observations, `[steps, features]`, and how many times too long a step is."""

    before: np.ndarray
    after: np.ndarray
    time_factor: float = 1.0

    @classmethod
    def of(cls, table: np.ndarray) -> "Steps":
        rows = np.sort(np.random.default_rng(0).permutation(len(table) - 1)[:_MAX_STEPS])
        return cls(table[rows], table[rows + 1])

    def mapped(
        self, order: np.ndarray | slice = slice(None), factor: object = 1.0, shift: object = 0.0
    ) -> "Steps":
        before, after = (x[:, order] * factor + shift for x in (self.before, self.after))
        return replace(self, before=before, after=after)


class ShiftScorer:
    """Each check concerns some features, and gives 0 if it is met and up to 1 if it is not.

    Args:
        bounds: `[2, features]`, of the observation space.
    """

    def __init__(self, statistics: Statistics, bounds: np.ndarray) -> None:
        self.statistics = s = statistics
        # The normalizer has seen the whole run, with the places where an untrained agent ends up.
        low = np.minimum(
            s.low, np.where(s.normalizer_std > 0, s.normalizer_mean - 4 * s.normalizer_std, s.low)
        )
        high = np.maximum(
            s.high, np.where(s.normalizer_std > 0, s.normalizer_mean + 4 * s.normalizer_std, s.high)
        )
        room = 0.25 * (high - low) + 1e-4 * (np.abs(low) + np.abs(high)) + 1e-9
        kept = (bounds[0] <= s.low) & (s.high <= bounds[1])  # some envs leave their own space
        self.low = np.where(kept, np.maximum(low - room, bounds[0] - 0.01 * room), low - room)
        self.high = np.where(kept, np.minimum(high + room, bounds[1] + 0.01 * room), high + room)
        self.size = np.hypot(s.mean, s.std)

        # Products of features mean most about their natural 0, unless that lies far outside their range.
        self._width = width = s.before.shape[1]
        self._centre = np.where(np.abs(s.mean) > 10 * s.std, s.mean, 0)[:width]
        self._unit = np.where(s.std > 0, s.std, 1)[:width]
        self.laws = dynamics.find_laws(self._scaled(s.before), self._scaled(s.after))
        in_laws = set().union(*(law.features for law in self.laws))
        self._lawless = np.array([i not in in_laws for i in range(len(s.mean))], bool)

    def _scaled(self, table: np.ndarray) -> np.ndarray:
        return (table[:, : self._width] - self._centre) / self._unit

    def outside(self, table: np.ndarray, features: np.ndarray | slice = slice(None)) -> np.ndarray:
        """By feature, the share of values that training never gave."""
        s, x = self.statistics, table[:, features]
        fractional = (s.whole & (s.std > 0))[features] & (np.abs(x - np.rint(x)) > 1e-3)
        return ((x < self.low[features]) | (x > self.high[features]) | fractional).mean(0)

    def ranges(self, steps: Steps, features: np.ndarray | slice = slice(None)) -> np.ndarray:
        x, share = steps.before[:, features], self.outside(steps.before, features)
        faint = (np.abs(x).max(0) < 0.02 * self.size[features]) & (x.std(0) > 0) & self._lawless[features]
        return np.where(faint, 1.0, np.where(share > _OUTSIDE_SHARE, np.minimum(0.3 + 2 * share, 1), 0))

    def paces(self, steps: Steps, features: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For features that no law covers: whether they often change faster than they ever did."""
        limit = 1.5 * self.statistics.change[features]
        change = np.abs(steps.after[:, features] - steps.before[:, features]) / steps.time_factor
        share = (change > limit).mean(0)
        return np.where((share > _BROKEN_SHARE) & (limit > 0) & self._lawless[features], share, 0)

    def strains(self, steps: Steps, among: list[dynamics.DynamicsRelation]) -> tuple[np.ndarray, float]:
        """By law, its check. Also a finer measure of all, which tells a good fit from a perfect one."""
        seen = dynamics.views(self._scaled(steps.before), self._scaled(steps.after), steps.time_factor)
        checks, fine = np.zeros(len(among)), 0.0
        for i, strain in enumerate(law.strain(seen) for law in among):
            if len(strain) >= dynamics.MIN_STEPS:
                checks[i] = max((strain > 1).mean() - _BROKEN_SHARE, 0) / (1 - _BROKEN_SHARE)
            # Shrinking the observations until no law can be tested mends nothing.
            fine += np.minimum(strain, 1).mean() if len(strain) >= dynamics.MIN_STEPS else 1
        return checks, fine

    def misfit(self, steps: Steps, features: Collection[int] | None = None) -> float:
        """The sum of the checks that concern these features, or of all."""
        columns = slice(None) if features is None else np.array(sorted(features))
        among = [law for law in self.laws if features is None or law.features & set(features)]
        checks, fine = self.strains(steps, among) if among else (np.zeros(0), 0.0)
        sizes = np.sqrt(np.square(steps.before[:, columns]).mean(0)), self.size[columns]
        unlike = np.minimum(np.abs(np.log((sizes[0] + 1e-12) / (sizes[1] + 1e-12))), 10).sum()
        alone = self.ranges(steps, columns).sum() + self.paces(steps, columns).sum()
        return float(alone + checks.sum() + 0.1 * fine + 0.003 * unlike)

    def blame(self, steps: Steps) -> np.ndarray:
        """By feature, the sum of the failed checks that concern it."""
        blame = self.ranges(steps) + self.paces(steps)
        for law, check in zip(self.laws, self.strains(steps, self.laws)[0], strict=True):
            blame[sorted(law.features)] += check
        return blame

    def failures(self, steps: Steps) -> float:
        return float((self.ranges(steps) + self.paces(steps)).sum() + self.strains(steps, self.laws)[0].sum())
