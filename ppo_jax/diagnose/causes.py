"""Finds the faults whose undoing makes recorded observations fit those of training."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.diagnose.scoring import ShiftScorer, Steps
from ppo_jax.export.statistics import profile

_MAX_FAULTS = 4
_MAX_SUSPECTS = 12
_CLEAR = 0.3  # a sum of failed checks that is more than chance
_TIE = 0.12
_UNITS = {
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
_FACTORS = [*_UNITS, 10, 0.1, *(2 ** (n / 4) for n in range(-40, 41) if abs(n) > 1)]
_TIME_FACTORS = [2 ** (n / 24) for n in range(-96, 97) if abs(n) > 4]


class Finding(NamedTuple):
    cause: str
    text: str
    features: Sequence[str] = ()


class _Repair(NamedTuple):
    finding: Finding
    steps: Steps
    features: tuple[int, ...] | None  # those that it changes; None for all
    doubt: float  # a repair with more freedom must do that much better


def find_causes(
    judge: ShiftScorer, table: np.ndarray, names: Sequence[str], dt: float | None
) -> list[Finding]:
    """`table` is `[observations, features]`, in order of time."""
    steps, found = Steps.of(table), list[Finding]()
    while len(found) < _MAX_FAULTS and (failures := judge.failures(steps)) >= _CLEAR:
        repairs = _repairs(judge, steps, names, dt)
        if found and _some_motion_is_right(judge, steps):  # a wrong time step would have changed all of it
            repairs = (repair for repair in repairs if repair.finding.cause != "time_step")
        (gain, best), *others = _ranked(judge, steps, repairs)
        # What is left after a first repair is often the agent's straying, so a second must explain more.
        needed = max(0.5, 0.7 * min(failures, 4)) if found else max(_CLEAR, 0.3 * min(failures, 4))
        if gain <= 0 or failures - judge.failures(best.steps) < needed:
            break
        rivals = (r.finding for own, r in others if own > gain - _TIE and r.features != best.features)
        finding = best.finding
        if rival := next(rivals, None):
            finding = finding._replace(text=f"{finding.text} Or else, fitting nearly as well: {rival.text}")
        steps, found = best.steps, [*found, finding]
    return found or _symptoms(judge, steps, names)


def _some_motion_is_right(judge: ShiftScorer, steps: Steps) -> bool:
    """Returns whether some feature changes from step to step as it did in training."""
    motion = [law for law in judge.laws if law.is_motion]
    return bool((judge.strains(steps, motion)[0] == 0).any())


def _ranked(judge: ShiftScorer, steps: Steps, repairs: Iterator[_Repair]) -> list[tuple[float, _Repair]]:
    """The best repair of each set of features, with its gain, best first."""
    before = functools.cache(lambda features: judge.misfit(steps, features))
    best: dict[Any, tuple[float, _Repair]] = {}
    for repair in repairs:
        gain = before(repair.features) - judge.misfit(repair.steps, repair.features) - repair.doubt
        if repair.features not in best or gain > best[repair.features][0]:
            best[repair.features] = gain, repair
    return sorted(best.values(), key=lambda entry: -entry[0])


def _repairs(judge: ShiftScorer, steps: Steps, names: Sequence[str], dt: float | None) -> Iterator[_Repair]:
    s, blame = judge.statistics, judge.blame(steps)
    if (normalized := s.normalizer_std > 0).any() and abs(np.median(steps.before[:, normalized])) < 10:
        text = (
            "The observations are already normalized, and the model normalizes them again. "
            "Give it the raw values: its normalizer is inside the file."
        )
        raw = steps.mapped(
            factor=np.where(normalized, s.normalizer_std, 1), shift=s.normalizer_mean * normalized
        )
        # Undoing it shrinks all values, which brings any of them into range. The laws must agree too.
        if judge.strains(raw, judge.laws)[0].sum() < 0.2 * len(judge.laws) + _CLEAR:
            yield _Repair(Finding("normalized_twice", text), raw, None, 0)
    for factor in _TIME_FACTORS if steps.time_factor == 1 else ():
        yield _Repair(_time_step(factor, dt), replace(steps, time_factor=factor), None, 0.02)

    suspects = [int(i) for i in np.argsort(-blame)[:_MAX_SUSPECTS] if blame[i] > 0]
    partners = range(len(names)) if len(names) <= 128 else suspects
    for i, j in sorted({(min(i, j), max(i, j)) for i in suspects for j in partners if i != j}):
        order = np.arange(len(names))
        order[[i, j]] = j, i
        text = f"{names[i]} and {names[j]} are swapped. Give the features in the order of training."
        yield _Repair(Finding("swapped", text, [names[i], names[j]]), steps.mapped(order), (i, j), 0.05)
    for i in suspects:
        lawful = any(i in law.features for law in judge.laws)
        for factor in [-1, *_FACTORS, *(-x for x in _UNITS)]:
            # With no law to go by, any feature that strays could be called too large.
            if lawful or not 0.2 < abs(factor) < 5:
                factors = np.where(np.arange(len(names)) == i, 1 / factor, 1)
                doubt = 0.1 if factor in _UNITS or factor == -1 else 0.15
                yield _Repair(_units(names[i], factor), steps.mapped(factor=factors), (i,), doubt)


def _time_step(factor: float, dt: float | None) -> Finding:
    pace = f"every {dt:g} s of the game's time" if dt else "as often as in training"
    return Finding(
        "time_step",
        f"The time step differs: everything moves about {factor:.2g} times as far in a step as in training. "
        f"Ask the model for an action {pace}, and check the game's time scale and speeds.",
    )


def _units(name: str, factor: float) -> Finding:
    if factor == -1:
        return Finding("units", f"{name} has the opposite sign to training's. Negate it.", [name])
    like = f" ({_UNITS[abs(factor)]}?)" if abs(factor) in _UNITS else ""
    text = f"{name} is in other units: about {factor:.3g} times as large as in training{like}. Convert it."
    return Finding("units", text, [name])


def _symptoms(judge: ShiftScorer, steps: Steps, names: Sequence[str]) -> list[Finding]:
    """For when no single fault explains them."""
    s, shares, found = judge.statistics, judge.outside(steps.before), []
    for i in np.flatnonzero(judge.ranges(steps))[:_MAX_SUSPECTS]:
        x = steps.before[:, i]
        text = (
            f"{names[i]} runs from {x.min():.4g} to {x.max():.4g}, and in training from {s.low[i]:.4g} to "
            f"{s.high[i]:.4g}. {shares[i]:.0%} of its values are out of range. Check how it is computed."
        )
        found.append(Finding("out_of_range", text, [names[i]]))
    checks = judge.strains(steps, judge.laws)[0]
    broken = [law for law, check in zip(judge.laws, checks, strict=True) if check >= _CLEAR]
    odd = sorted({*(law.subject for law in broken), *np.flatnonzero(judge.paces(steps)).tolist()})
    if odd:
        listed = [names[i] for i in odd[:_MAX_SUSPECTS]]
        text = (
            f"The env behaves otherwise than in training, as seen in {', '.join(listed)}, and no time step "
            "explains it. Compare its parameters, such as masses and forces, and how actions are applied, "
            "and check that the recording leaves no step out."
        )
        found.insert(0, Finding("env_parameters", text, listed))
    return found


def image_causes(name: str, images: np.ndarray, known: Mapping[str, Any]) -> Iterator[Finding]:
    low, high, span = images.min(), images.max(), known["high"] - known["low"]
    ranges = (
        f"{name} runs from {low:.4g} to {high:.4g}, and in training from {known['low']:.4g} to "
        f"{known['high']:.4g}."
    )
    if span > 0 and not span / 20 < high - low < span * 20:
        yield Finding("units", f"{ranges} Give it in the units of training, such as raw bytes.", [name])
    elif low < known["low"] - span or high > known["high"] + span:
        yield Finding("out_of_range", f"{ranges} Check how it is computed.", [name])
    else:
        for axis, (expected, spread) in enumerate(zip(known["profiles"], known["spreads"], strict=True)):
            if expected is None:
                continue
            found = profile(images, axis).mean(0)
            direct, mirrored = (np.sqrt(np.square(x - expected).mean()) for x in (found, found[::-1]))
            if direct > 3 * mirrored and direct > spread + 0.01 * span:
                what = (
                    "channels in the opposite order (BGR for RGB?)" if len(found) <= 4 else "a mirror image"
                )
                yield Finding("swapped", f"{name} is reversed along axis {axis}: {what}. Flip it.", [name])
