"""Fits dynamics relations to training observations, such as "position changes by 0.02 * speed".

A faulty deployment takes the agent to other states, so the distribution of its observations says little about
the fault. The env's dynamics hold in every state, and each kind of fault violates them in its own way.
"""

import itertools
from dataclasses import dataclass

import numpy as np

# The views of one feature in a transition: its value before and after, their mean, the change, and the
# absolute change.
BEFORE, AFTER, MIDPOINT, CHANGE, ABS_CHANGE = range(5)
Term = tuple[tuple[int, int], ...]  # a product of (view, feature) factors; the empty one is the constant 1

MIN_STEPS = 16  # a relation is not tested on fewer transitions
_MAX_TERMS = 3  # besides the constant
_MAX_RELATIVE_ERROR = 0.24  # a relation is kept if its error is below this share of its target's scale
_RELATIVE_TOLERANCE = 0.1  # the share of a prediction that is allowed on top of that error
_ROUNDING = 2.0**-8  # a few times the error of float16, in which a model of 0.1.0 stores transitions


def stack_views(before: np.ndarray, after: np.ndarray, time_factor: float = 1.0) -> np.ndarray:
    """Returns all views `[view, features, steps]` of transitions `[steps, features]`.

    Changes are scaled to what they would be in a step `time_factor` times shorter.
    """
    change = (after - before) / time_factor
    return np.stack([x.T for x in (before, after, (before + after) / 2, change, np.abs(change))])


def _evaluate(term: Term, views: np.ndarray) -> np.ndarray:
    product = np.ones(views.shape[2])
    for factor in term:
        product = product * views[factor]
    return product


@dataclass(frozen=True)
class DynamicsRelation:
    """Says that `target` is a weighted sum of `terms` in every transition."""

    target: Term
    terms: tuple[Term, ...]
    weights: np.ndarray  # [terms]
    error: float  # a bound that the absolute error stayed within on most held-out transitions

    @property
    def target_feature(self) -> int:
        return self.target[0][1]

    @property
    def is_motion(self) -> bool:
        """Returns whether it predicts a feature's change, and not a constraint such as sin² + cos² = 1."""
        return self.target[0][0] in (CHANGE, ABS_CHANGE)

    @property
    def features(self) -> set[int]:
        return {feature for term in (self.target, *self.terms) for _, feature in term}

    def residual(self, views: np.ndarray) -> np.ndarray:
        """Returns each transition's error in units of the tolerance, so that above 1 is a violation.

        Transitions in which both the target and its prediction are too small to tell are left out.
        """
        actual = _evaluate(self.target, views)
        expected = self.weights @ np.array([_evaluate(term, views) for term in self.terms])
        informative = np.maximum(np.abs(actual), np.abs(expected)) > 3 * self.error
        tolerance = self.error + _RELATIVE_TOLERANCE * np.abs(expected)
        return (np.abs(actual - expected) / tolerance)[informative]


def fit_relations(before: np.ndarray, after: np.ndarray) -> list[DynamicsRelation]:
    """Returns the relations that hold in these transitions, `[steps, features]`.

    Each feature has three candidate targets: its change, its absolute change and its square. A relation is
    fitted to half of the transitions, and must hold for the other half.
    """
    if len(before) < 4 * MIN_STEPS:
        return []
    abs_changes = np.abs(after - before)
    smooth = (abs_changes <= 4 * np.quantile(abs_changes, 0.9, 0)).all(1)  # no jump, such as a pickup's
    if smooth.sum() < 4 * MIN_STEPS:
        return []
    views = stack_views(before[smooth], after[smooth])
    varying = np.flatnonzero(views[BEFORE].std(1) > 1e-6).tolist()
    pairs = list(itertools.combinations_with_replacement(varying, 2))
    static_terms: list[Term] = [((BEFORE, i),) for i in varying]
    static_terms += [((BEFORE, i), (BEFORE, j)) for i, j in pairs]
    motion_terms: list[Term] = [((view, i),) for view in (AFTER, CHANGE) for i in varying]
    motion_terms += [((MIDPOINT, i), (AFTER, j)) for i in varying for j in varying]
    terms = static_terms + motion_terms
    term_values = np.array([_evaluate(term, views) for term in terms]).reshape(len(terms), views.shape[2])
    is_static = np.arange(len(terms)) < len(static_terms)

    relations = []
    for i in varying:
        # A term that contains the target would predict it trivially.
        uses_feature = np.array([any(j == i for _, j in term) for term in terms])
        uses_next_value = np.array([any(j == i and view != BEFORE for view, j in term) for term in terms])
        for target, allowed in (
            (((CHANGE, i),), ~uses_next_value),
            (((ABS_CHANGE, i),), np.zeros_like(uses_feature)),  # only a constant, as in a grid world
            (((BEFORE, i), (BEFORE, i)), is_static & ~uses_feature),
        ):
            candidates = [terms[k] for k in np.flatnonzero(allowed)]
            relations.append(_fit(target, candidates, term_values[allowed], views))
    return [relation for relation in relations if relation]


def _fit(
    target: Term, terms: list[Term], term_values: np.ndarray, views: np.ndarray
) -> DynamicsRelation | None:
    """Fits one target by forward selection among `terms`, or returns None if no fit is close enough.

    A longer fit replaces a shorter one only if it clearly lowers the error. Even transitions are fitted, and
    odd ones are held out. `term_values` is `[terms, steps]`.
    """
    y, best = _evaluate(target, views), None
    if y.std() == 0 and target[0][0] != ABS_CHANGE:
        return None
    # Each term's values, less their projection on the constant and on the terms chosen so far.
    orthogonal = term_values[:, ::2] - term_values[:, ::2].mean(1, keepdims=True)
    # A term that adds only rounding would get a huge weight, and fail on a recording that is not so rounded.
    # Values are rounded on the scale of their feature, which is 1 here, and changes on their own scale.
    least_scale = [0 if term[0][0] == CHANGE else 1 for term in terms]
    scales = np.maximum(np.sqrt(np.mean(term_values**2, 1)), least_scale)
    rounding = _ROUNDING * scales * np.sqrt(orthogonal.shape[1])
    chosen: list[int] = []
    for _ in range(_MAX_TERMS + 1):
        x = np.vstack([np.ones(len(y)), term_values[chosen]])
        weights = np.linalg.lstsq(x[:, ::2].T, y[::2])[0]
        residual = y - weights @ x
        error = 2 * np.quantile(np.abs(residual[1::2]), 0.9) + 2e-3 * np.sqrt(np.mean(y**2))
        if best is None or error < 0.6 * best.error:
            best = DynamicsRelation(target, ((), *(terms[k] for k in chosen)), weights, float(error))
        norms = np.linalg.norm(orthogonal, axis=1)
        if not len(usable := np.flatnonzero(norms > rounding)):
            break
        chosen.append(int(usable[np.argmax(np.abs(orthogonal[usable] @ residual[::2]) / norms[usable])]))
        direction = orthogonal[chosen[-1]] / norms[chosen[-1]]
        orthogonal = orthogonal - np.outer(orthogonal @ direction, direction)
    assert best
    # A square must be predicted well against its spread: if it is merely near a constant, that comes from the
    # policy and not from the env.
    scale = max(np.quantile(np.abs(y), 0.75), np.sqrt(np.mean(y**2))) if best.is_motion else 0.3 * y.std()
    return best if best.error < _MAX_RELATIVE_ERROR * scale else None
