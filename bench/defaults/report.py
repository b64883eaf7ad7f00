"""Shows the suite's results as a table, as interquartile means and as a chart, and lists missed targets."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import common
from bench.defaults import aggregate
from bench.defaults.tasks import Task
from bench.defaults.trials import Trial

FAILED = 0.5  # a seed below this normalized score has failed to learn
MUCH_WORSE = 0.1  # normalized

Results = Mapping[Task, Sequence[Trial]]


def _mean(trials: Sequence[Trial]) -> float:
    return statistics.fmean(trial.score for trial in trials)


def _normalized(results: Results, tasks: Sequence[Task]) -> dict[str, list[float]]:
    return {task.name: [task.normalized(trial.score) for trial in results[task]] for task in tasks}


def _weights(tasks: Sequence[Task]) -> dict[str, float]:
    """Every env counts the same, however many env counts or budgets it has."""
    counts = Counter(task.env for task in tasks)
    return {task.name: 1 / counts[task.env] for task in tasks}


def _number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.{1 if abs(x) >= 10 else 2}f}"


def table(results: Results, baseline: Results) -> str:
    rows = []
    for task, trials in results.items():
        scores = [trial.score for trial in trials]
        mean, low, high = map(_number, aggregate.mean(scores))
        before = [_number(_mean(baseline[task])) if task in baseline else ""] * bool(baseline)
        seconds = statistics.fmean(trial.seconds for trial in trials)
        rows.append(
            [
                task.name + " (set aside)" * task.is_held_out,
                *(f"{task.steps / 1e6:g}M", len(scores), mean, f"{low} to {high}", _number(min(scores))),
                *(*before, f"{task.reference:,g}", f"{seconds:,.0f} s"),
            ]
        )
    header = ["task", "steps", "seeds", "mean", "interval", "worst seed", *["baseline"] * bool(baseline)]
    return common.table([*header, "reference", "time"], rows)


def _groups(results: Results) -> dict[str, list[Task]]:
    groups = {
        label: [task for task in results if task.is_held_out == is_held_out]
        for label, is_held_out in (("tuned on", False), ("set aside", True))
    }
    return {label: tasks for label, tasks in groups.items() if tasks}


def _gain(results: Results, baseline: Results, tasks: Sequence[Task]) -> aggregate.Estimate:
    return aggregate.difference(_normalized(results, tasks), _normalized(baseline, tasks), _weights(tasks))


def summary(results: Results, baseline: Results) -> list[str]:
    lines = []
    for label, tasks in _groups(results).items():
        scores = _normalized(results, tasks)
        worst, name = min((min(x), name) for name, x in scores.items())
        lines.append(
            f"The {len(tasks)} tasks {label}: interquartile mean "
            f"{aggregate.overall(scores, _weights(tasks))}; worst seed {worst:.2f}, in {name}."
        )
        if shared := [task for task in tasks if task in baseline]:
            before = aggregate.overall(_normalized(baseline, shared), _weights(shared))
            gain = _gain(results, baseline, shared)
            lines.append(
                f"  The baseline has {len(shared)} of them, at {before}. The gain on those is {gain}."
            )
    return lines


def misses(results: Results, baseline: Results) -> list[str]:
    found = []
    for task, trials in results.items():
        mean, worst = _mean(trials), min(trial.score for trial in trials)
        if task.target is not None and mean < task.target:
            found.append(f"{task.name}: {mean:.4g} is below {task.target:,g}")
        if task.family == "classic" and task.normalized(worst) < FAILED:
            found.append(f"{task.name}: a seed failed to learn, at {worst:.4g}")
        if task.family == "mpe2" and worst < task.random:
            found.append(f"{task.name}: a seed ended at {worst:.4g}, below an untrained policy")
        if task in baseline and (task.is_held_out or task.family == "minatar"):
            before = _mean(baseline[task])
            if task.normalized(mean) < task.normalized(before) - MUCH_WORSE * task.is_held_out:
                found.append(f"{task.name}: {mean:.4g} is below the baseline's {before:.4g}")
    held_out = [task for task in results if task.is_held_out and task in baseline]
    if held_out and _gain(results, baseline, held_out).low <= 0:
        found.append("the tasks set aside: the gain's interval includes 0")
    return found


def chart(by_name: Mapping[str, Results], path: Path) -> None:
    """Draws every seed's normalized score by task, and below them the interquartile means."""
    from matplotlib.figure import Figure

    first = next(iter(by_name.values()))
    groups = _groups(first)
    tasks = [task for group in groups.values() for task in group]
    labels = [task.name + " *" * task.is_held_out for task in tasks]
    labels += [f"interquartile mean, {label}" for label in groups]
    figure = Figure(figsize=(8, 1.3 + 0.2 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for index, (name, results) in enumerate(by_name.items()):
        color, shift = f"C{index}", 0.3 * (index - (len(by_name) - 1) / 2)
        dots = [
            (task.normalized(trial.score), row + shift)
            for row, task in enumerate(tasks)
            for trial in results.get(task, ())
        ]
        axes.plot(*zip(*dots, strict=True), "o", color=color, markersize=3.5, alpha=0.65, label=name)
        for row, group in enumerate(groups.values(), len(tasks)):
            if all(task in results for task in group):
                x = aggregate.overall(_normalized(results, group), _weights(group))
                axes.plot([x.low, x.high], [row + shift] * 2, color=color, linewidth=2)
                axes.plot(x.value, row + shift, "D", color=color, markersize=4)
    for level in (0, 1):
        axes.axvline(level, color="0.5", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(
        ylim=(len(labels) - 0.3, -0.7),
        xlabel="score of each seed: 0 is random, 1 the reference (* set aside)",
    )
    axes.grid(axis="y", color="0.92")
    figure.legend(loc="outside upper center", ncols=len(by_name), frameon=False)
    figure.savefig(path, dpi=110)
