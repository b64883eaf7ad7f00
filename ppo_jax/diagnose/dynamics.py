"""Simple laws that the training observations obey, such as "position changes by 0.02 times speed".

A faulty deployment makes the agent go to other places, so the spread of its observations says little about
the fault. The env's laws hold wherever the agent goes, and a fault breaks them in a way of its own.
"""

import itertools
from dataclasses import dataclass

import numpy as np

# A factor is a view of one feature: before a step, after it, their mean, the change, or the change's size.
BEFORE, AFTER, MIDDLE, CHANGE, SIZE = range(5)
Term = tuple[tuple[int, int], ...]  # a product of (view, feature); the empty one is the constant

MIN_STEPS = 16
_MAX_TERMS = 3
_LOOSE = 0.12  # a law's usual error may be this share of what it predicts
_SLACK = 0.1  # of a prediction, allowed on top of that error


def views(before: np.ndarray, after: np.ndarray, time_factor: float = 1.0) -> np.ndarray:
    """`[view, features, steps]`, with changes as they would be in a step `time_factor` times shorter."""
    change = (after - before) / time_factor
    return np.stack([x.T for x in (before, after, (before + after) / 2, change, np.abs(change))])


def _value(term: Term, seen: np.ndarray) -> np.ndarray:
    product = np.ones(seen.shape[2])
    for factor in term:
        product = product * seen[factor]
    return product


@dataclass(frozen=True)
class DynamicsRelation:
    target: Term
    terms: tuple[Term, ...]
    weights: np.ndarray
    error: float

    @property
    def subject(self) -> int:
        return self.target[0][1]

    @property
    def is_motion(self) -> bool:
        return self.target[0][0] in (CHANGE, SIZE)

    @property
    def features(self) -> set[int]:
        return {feature for term in (self.target, *self.terms) for _, feature in term}

    def strain(self, seen: np.ndarray) -> np.ndarray:
        """Above 1 where a step breaks the law. Steps where too little happens to tell are left out."""
        actual = _value(self.target, seen)
        expected = self.weights @ np.array([_value(term, seen) for term in self.terms])
        telling = np.maximum(np.abs(actual), np.abs(expected)) > 3 * self.error
        return (np.abs(actual - expected) / (self.error + _SLACK * np.abs(expected)))[telling]


def find_laws(before: np.ndarray, after: np.ndarray) -> list[DynamicsRelation]:
    """From steps `[steps, features]`. A law is fitted to half of them, and must hold for the others."""
    if len(before) < 4 * MIN_STEPS:
        return []
    sizes = np.abs(after - before)
    smooth = (sizes <= 4 * np.quantile(sizes, 0.9, 0)).all(1)  # without jumps, such as a pickup's
    if smooth.sum() < 4 * MIN_STEPS:
        return []
    seen = views(before[smooth], after[smooth])
    varying = np.flatnonzero(seen[BEFORE].std(1) > 1e-6).tolist()
    pairs = list(itertools.combinations_with_replacement(varying, 2))
    still: list[Term] = [((BEFORE, i),) for i in varying] + [((BEFORE, i), (BEFORE, j)) for i, j in pairs]
    moving: list[Term] = [((view, i),) for view in (AFTER, CHANGE) for i in varying]
    moving += [((MIDDLE, i), (AFTER, j)) for i in varying for j in varying]
    terms = still + moving
    table = np.array([_value(term, seen) for term in terms]).reshape(len(terms), seen.shape[2])

    laws = []
    for i in varying:
        own = np.array([any(j == i for _, j in term) for term in terms])
        own_later = np.array([any(j == i and view != BEFORE for view, j in term) for term in terms])
        is_still = np.arange(len(terms)) < len(still)
        for target, allowed in (
            (((CHANGE, i),), ~own_later),
            (((SIZE, i),), np.zeros_like(own)),
            (((BEFORE, i), (BEFORE, i)), is_still & ~own),
        ):
            laws.append(_fit(target, [terms[k] for k in np.flatnonzero(allowed)], table[allowed], seen))
    return [law for law in laws if law]


def _fit(target: Term, terms: list[Term], table: np.ndarray, seen: np.ndarray) -> DynamicsRelation | None:
    """Adds the most helpful term, for as long as that clearly lowers the error on the held-out steps."""
    y, best = _value(target, seen), None
    if y.std() == 0 and target[0][0] != SIZE:
        return None
    rest = table[:, ::2] - table[:, ::2].mean(1, keepdims=True)
    chosen: list[int] = []
    for _ in range(_MAX_TERMS + 1):
        x = np.vstack([np.ones(len(y)), table[chosen]])
        weights = np.linalg.lstsq(x[:, ::2].T, y[::2])[0]
        residual = y - weights @ x
        error = 2 * np.quantile(np.abs(residual[1::2]), 0.9) + 2e-3 * np.sqrt(np.mean(y**2))
        if best is None or error < 0.6 * best.error:
            best = DynamicsRelation(target, ((), *(terms[k] for k in chosen)), weights, float(error))
        if not terms:
            break
        lengths = np.linalg.norm(rest, axis=1) + 1e-6
        chosen.append(int(np.argmax(np.abs(rest @ residual[::2]) / lengths)))
        unit = rest[chosen[-1]] / lengths[chosen[-1]]
        rest = rest - np.outer(rest @ unit, unit)
    assert best
    # That a feature's square is nearly constant is the policy's doing, and not the env's.
    scale = max(np.quantile(np.abs(y), 0.75), np.sqrt(np.mean(y**2))) if best.is_motion else 0.3 * y.std()
    return best if best.error < 2 * _LOOSE * scale else None
