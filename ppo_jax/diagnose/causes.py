"""Finds deployment faults by trying repairs on the recorded observations.

A repair undoes one possible fault, such as swapped features or wrong units. If the repaired observations fit
those of training, that fault is reported.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.diagnose.scoring import ShiftScorer, Transitions
from ppo_jax.export.statistics import axis_profile

_MAX_FAULTS = 4
_MAX_SUSPECTS = 12  # features
_SIGNIFICANT = 0.3  # a sum of failed checks that is more than chance
_TIE_MARGIN = 0.12  # a repair whose gain is this close to the best one's is reported too
_UNIT_MIXUPS = {
    180 / np.pi: "degrees for radians",
    np.pi / 180: "radians for degrees",
    100: "centimetres for metres, or percent",
    0.01: "metres for centimetres, or a share for percent",
    1000: "millimetres for metres",
    0.001: "metres for millimetres",
    3.6: "km/h for m/s",
    255: "bytes for a share",
    1 / 255: "a share for bytes",
}
_SCALE_FACTORS = [*_UNIT_MIXUPS, 10, 0.1, *(2 ** (n / 4) for n in range(-40, 41) if abs(n) > 1)]
_TIME_FACTORS = [2 ** (n / 24) for n in range(-96, 97) if abs(n) > 4]


class Finding(NamedTuple):
    """One diagnosed cause. Its fields are the keys of the command's JSON output."""

    cause: str  # one of the names in docs/evaluate.md
    text: str
    features: Sequence[str] = ()


class _Repair(NamedTuple):
    """A possible fault, with the transitions as they are once it is undone."""

    finding: Finding
    transitions: Transitions
    features: tuple[int, ...] | None  # those that it changes; None for all
    penalty: float  # taken off its gain, so that a repair with more freedom must fit better


def find_causes(
    scorer: ShiftScorer, table: np.ndarray, names: Sequence[str], dt: float | None
) -> list[Finding]:
    """Returns the faults that explain a recording, or else its symptoms. A sound recording has neither.

    The search is greedy: it applies the best repair, and looks for another in what remains.

    Args:
        table: `[observations, features]`, in order of time.
        names: The name of each feature.
        dt: The env's time step in training, in seconds, if it is known.
    """
    transitions = Transitions.sample(table)
    findings: list[Finding] = []
    if not len(scorer.statistics.before):  # by ranges alone, almost any repair would seem to fit
        return _describe_symptoms(scorer, transitions, names)
    while len(findings) < _MAX_FAULTS and (failures := scorer.failures(transitions)) >= _SIGNIFICANT:
        repairs = _propose_repairs(scorer, transitions, names, dt)
        if findings and _some_motion_is_right(scorer, transitions):  # a wrong time step changes all motion
            repairs = (repair for repair in repairs if repair.finding.cause != "time_step")
        (best_gain, best), *runners_up = _rank_repairs(scorer, transitions, repairs)
        # What remains after one repair is often just the agent in unusual states, so another must do more.
        needed = max(0.5, 0.7 * min(failures, 4)) if findings else max(_SIGNIFICANT, 0.3 * min(failures, 4))
        if best_gain <= 0 or failures - scorer.failures(best.transitions) < needed:
            break
        finding = best.finding
        if runners_up and runners_up[0][0] > best_gain - _TIE_MARGIN:
            alternative = runners_up[0][1].finding.text
            finding = finding._replace(text=f"{finding.text} Or else, fitting nearly as well: {alternative}")
        findings.append(finding)
        transitions = best.transitions
    return findings or _describe_symptoms(scorer, transitions, names)


def _some_motion_is_right(scorer: ShiftScorer, transitions: Transitions) -> bool:
    """Returns whether some feature changes from step to step as it did in training."""
    motion = [relation for relation in scorer.relations if relation.is_motion]
    return bool((scorer.relation_scores(transitions, motion) == 0).any())


def _rank_repairs(
    scorer: ShiftScorer, transitions: Transitions, repairs: Iterator[_Repair]
) -> list[tuple[float, _Repair]]:
    """Returns the best repair of each set of features, with how much it lowers the score, best first."""
    score_before = functools.cache(lambda features: scorer.score(transitions, features))
    best: dict[Any, tuple[float, _Repair]] = {}
    for repair in repairs:
        gain = (
            score_before(repair.features) - scorer.score(repair.transitions, repair.features) - repair.penalty
        )
        if repair.features not in best or gain > best[repair.features][0]:
            best[repair.features] = gain, repair
    return sorted(best.values(), key=lambda entry: -entry[0])


def _propose_repairs(
    scorer: ShiftScorer, transitions: Transitions, names: Sequence[str], dt: float | None
) -> Iterator[_Repair]:
    """Yields the repairs to try: of double normalization, the time step, swaps, and units."""
    stats, feature_scores = scorer.statistics, scorer.feature_scores(transitions)
    normalized = stats.normalizer_std > 0
    if normalized.any() and abs(np.median(transitions.before[:, normalized])) < 10:
        text = (
            "The observations are already normalized, and the model normalizes them again. "
            "Give it the raw values: its normalizer is inside the file."
        )
        raw = transitions.transform(
            factor=np.where(normalized, stats.normalizer_std, 1), shift=stats.normalizer_mean * normalized
        )
        # Undoing it shrinks the values, which brings any into range, so the relations must hold too.
        if scorer.relation_scores(raw, scorer.relations).sum() < 0.2 * len(scorer.relations) + _SIGNIFICANT:
            yield _Repair(Finding("normalized_twice", text), raw, None, 0)
    for factor in _TIME_FACTORS if transitions.time_factor == 1 else ():
        yield _Repair(_time_step_finding(factor, dt), replace(transitions, time_factor=factor), None, 0.02)

    suspects = [int(i) for i in np.argsort(-feature_scores)[:_MAX_SUSPECTS] if feature_scores[i] > 0]
    partners = range(len(names)) if len(names) <= 128 else suspects
    for i, j in sorted({(min(i, j), max(i, j)) for i in suspects for j in partners if i != j}):
        order = np.arange(len(names))
        order[[i, j]] = j, i
        text = f"{names[i]} and {names[j]} are swapped. Give the features in the order of training."
        yield _Repair(
            Finding("swapped", text, [names[i], names[j]]), transitions.transform(order), (i, j), 0.05
        )
    for i in suspects:
        in_a_relation = any(i in relation.features for relation in scorer.relations)
        for factor in [-1, *_SCALE_FACTORS, *(-x for x in _UNIT_MIXUPS)]:
            # Without a relation, a small factor would explain away any feature that is out of range.
            if in_a_relation or not 0.2 < abs(factor) < 5:
                factors = np.where(np.arange(len(names)) == i, 1 / factor, 1)
                penalty = 0.1 if factor in _UNIT_MIXUPS or factor == -1 else 0.15
                yield _Repair(
                    _units_finding(names[i], factor), transitions.transform(factor=factors), (i,), penalty
                )


def _time_step_finding(factor: float, dt: float | None) -> Finding:
    pace = f"every {dt:g} s of the game's time" if dt else "as often as in training"
    return Finding(
        "time_step",
        f"The time step differs: everything moves about {factor:.2g} times as far in a step as in training. "
        f"Ask the model for an action {pace}, and check the game's time scale and speeds.",
    )


def _units_finding(name: str, factor: float) -> Finding:
    if factor == -1:
        return Finding("units", f"{name} has the opposite sign to training's. Negate it.", [name])
    hint = f" ({_UNIT_MIXUPS[abs(factor)]}?)" if abs(factor) in _UNIT_MIXUPS else ""
    text = f"{name} is in other units: about {factor:.3g} times as large as in training{hint}. Convert it."
    return Finding("units", text, [name])


def _describe_symptoms(scorer: ShiftScorer, transitions: Transitions, names: Sequence[str]) -> list[Finding]:
    """Returns which checks fail, for when no repair explains them."""
    stats, findings = scorer.statistics, []
    shares = scorer.share_out_of_range(transitions.before)
    for i in np.flatnonzero(scorer.range_scores(transitions))[:_MAX_SUSPECTS]:
        x = transitions.before[:, i]
        text = (
            f"{names[i]} runs from {x.min():.4g} to {x.max():.4g}, and in training from "
            f"{stats.low[i]:.4g} to {stats.high[i]:.4g}. {shares[i]:.0%} of its values are out of range. "
            "Check how it is computed."
        )
        findings.append(Finding("out_of_range", text, [names[i]]))
    scores = scorer.relation_scores(transitions, scorer.relations)
    violated = [
        relation for relation, score in zip(scorer.relations, scores, strict=True) if score >= _SIGNIFICANT
    ]
    too_fast = np.flatnonzero(scorer.rate_scores(transitions)).tolist()
    affected = sorted({*(relation.target_feature for relation in violated), *too_fast})
    if affected:
        listed = [names[i] for i in affected[:_MAX_SUSPECTS]]
        text = (
            f"The env behaves otherwise than in training, as seen in {', '.join(listed)}, and no time step "
            "explains it. Compare its parameters, such as masses and forces, and how actions are applied, "
            "and check that the recording leaves no step out."
        )
        findings.insert(0, Finding("env_parameters", text, listed))
    return findings


def image_causes(name: str, images: np.ndarray, summary: Mapping[str, Any]) -> Iterator[Finding]:
    """Yields the faults of one input that is summarized as a whole: wrong units or range, or a flip.

    Args:
        images: `[observations, ...]`.
        summary: The input's entry in `Statistics.pooled`.
    """
    low, high, span = images.min(), images.max(), summary["high"] - summary["low"]
    ranges = (
        f"{name} runs from {low:.4g} to {high:.4g}, and in training from {summary['low']:.4g} to "
        f"{summary['high']:.4g}."
    )
    if span > 0 and not span / 20 < high - low < span * 20:
        yield Finding("units", f"{ranges} Give it in the units of training, such as raw bytes.", [name])
    elif low < summary["low"] - span or high > summary["high"] + span:
        yield Finding("out_of_range", f"{ranges} Check how it is computed.", [name])
    else:
        for axis, (expected, spread) in enumerate(zip(summary["profiles"], summary["spreads"], strict=True)):
            if expected is None:
                continue
            recorded = axis_profile(images, axis).mean(0)
            direct, mirrored = (np.sqrt(np.square(x - expected).mean()) for x in (recorded, recorded[::-1]))
            if direct > 3 * mirrored and direct > spread + 0.01 * span:
                meaning = (
                    "channels in the opposite order (BGR for RGB?)"
                    if len(recorded) <= 4
                    else "a mirror image"
                )
                yield Finding("swapped", f"{name} is reversed along axis {axis}: {meaning}. Flip it.", [name])
