"""Ranks trials by the interquartile mean of their seeds' scores, as a table and a picture."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ppo_jax.config.values import shorten
from ppo_jax.run.callbacks import Result
from ppo_jax.run.scoring import Objective
from ppo_jax.sweeps.trials import Trial, overrides

Entry = dict[str, Any]


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Returns the mean along the last axis, without the lowest and the highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def interval(scores: np.ndarray) -> list[float] | None:
    """Returns the 95% interval of the interquartile mean, by the t-test of Tukey and McLaughlin (1963).

    Below four seeds that is Student's. A bootstrap of three seeds would miss the truth one time in four.
    """
    from scipy.special import stdtrit

    if (count := len(scores)) < 2:
        return None
    middle = np.sort(scores)[count // 4 : count - count // 4]
    squares = count * np.clip(scores, middle[0], middle[-1]).var()
    half_width = stdtrit(len(middle) - 1, 0.975) * np.sqrt(squares / (len(middle) * (len(middle) - 1)))
    return [float(middle.mean() - half_width), float(middle.mean() + half_width)]


def rank(trials: Sequence[Trial], results: Sequence[Sequence[Result]], objective: Objective) -> list[Entry]:
    """Returns the entries of ranking.json, best first.

    A trial with failed seeds comes after all without, since its mean is only that of the lucky ones.
    """

    def score_of(result: Result) -> float | None:
        """Returns the last model's test score. Only for a return can that of training stand in."""
        is_return = objective.metric == "episode_return"
        return result.episode_return if result.score is None and is_return else result.score

    entries = []
    for number, (trial, seed_results) in enumerate(zip(trials, results, strict=True)):
        by_run = {r.run_dir.name: score_of(r) for r in seed_results}
        failed = [r.run_dir.name for r in seed_results if r.status == "failed"]
        scores = np.array([x for name, x in by_run.items() if x is not None and name not in failed])
        iqm = float(interquartile_mean(scores)) if len(scores) else None
        entries.append(
            {
                "trial": number,
                "settings": trial,
                "iqm": iqm,
                "interval": interval(scores),
                "scores": by_run,
                "tests": {r.run_dir.name: r.test and dataclasses.asdict(r.test) for r in seed_results},
                "failed": failed,
            }
        )
    return sorted(
        entries,
        key=lambda entry: (entry["iqm"] is None, bool(entry["failed"]), -objective.merit(entry["iqm"] or 0)),
    )


def _label(entry: Entry) -> str:
    failed = f" ({len(entry['failed'])} failed)" if entry["failed"] else ""
    return shorten(" ".join(overrides(entry["settings"])) or f"{len(entry['scores'])} seeds", 100) + failed


def table(entries: Sequence[Entry]) -> str:
    lines = [f"{'trial':>5}  {'IQM':>10}  {'95% interval':<24}  settings"]
    for entry in entries:
        iqm = "-" if entry["iqm"] is None else f"{entry['iqm']:.5g}"
        bounds = "{:.5g} to {:.5g}".format(*entry["interval"]) if entry["interval"] else "-"
        lines.append(f"{entry['trial']:>5}  {iqm:>10}  {bounds:<24}  {_label(entry)}")
    tests = [test for entry in entries for test in entry["tests"].values() if test]
    if counts := sorted({test["episodes"] for test in tests}):
        count = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
        untested = sum(x is not None for entry in entries for x in entry["scores"].values()) - len(tests)
        but = f", but {untested:,} had no test" * (untested > 0)
        lines.append(f"A run's score is that of its last model in {count} test episodes{but}.")
    return "\n".join(lines)


def picture(entries: Sequence[Entry]) -> bytes:
    """Returns a PNG of the first 40 entries."""
    entries, content = entries[:40], io.BytesIO()
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure((10, 1.4 + 0.35 * len(entries)), layout="constrained")
        axes = figure.subplots()
        for place, entry in enumerate(entries):
            scores = [
                x for name, x in entry["scores"].items() if x is not None and name not in entry["failed"]
            ]
            if entry["interval"]:
                axes.hlines(place, *entry["interval"], color="#b4c8e8", linewidth=9)
            axes.plot(scores, [place] * len(scores), ".", color="0.35")
            if scores:
                axes.plot(entry["iqm"], place, "|", color="#1f4e9c", markersize=15, markeredgewidth=2.5)
        axes.set_yticks(range(len(entries)), [f"{e['trial']}: {_label(e)}" for e in entries], fontsize=8)
        axes.set(
            ylim=(len(entries) - 0.5, -0.5), xlabel="score: seeds, interquartile mean and its 95% interval"
        )
        axes.grid(axis="x", alpha=0.25)
        figure.savefig(content, format="png", dpi=130)
    return content.getvalue()
