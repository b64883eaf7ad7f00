"""Env steps a second of ppo_jax beside its peers, on the same work in the same run.

    python -m bench.throughput [WORKLOAD ...] [--rounds 3] [--seconds 8]

The trainers take turns, each in a fresh process. Without names it runs the workloads that suit the device.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench import common, contenders
from bench.workloads import WORKLOADS

ON_CPU = ["small", "preset", "cpu", "continuous", "obs50", "cpu_wide"]
ON_ACCELERATOR = ["small", "standard", "large", "wide", "continuous", "obs50"]
# Times Rejax's speed.
TARGETS = {
    "cpu": {"small": 2.0, "preset": 3.0, "cpu": 3.5, "continuous": 3.0, "obs50": 3.0, "cpu_wide": 2.0},
    "gpu": {"small": 1.7, "standard": 4.0, "large": 4.0, "wide": 1.7},
}
# For the `cpu` workload on a CPU.
LEAST_SHARE_OF_LIMIT = 0.7
MOST_COLD_START = 1.5  # times Rejax's
_SB3_MAX_ENVS = 4096  # it makes a Python object of each


def measure(name: str, trainers: list[str], args: argparse.Namespace) -> dict[str, Any]:
    work = WORKLOADS[name]
    trainers = [t for t in trainers if t != "stable_baselines3" or work.envs <= _SB3_MAX_ENVS]
    rounds: dict[str, list[dict[str, Any]]] = {trainer: [] for trainer in trainers}
    with tempfile.TemporaryDirectory() as cache:  # so the first round compiles, and the others start warm
        for turn in range(args.rounds):
            for trainer in trainers:
                patience = args.patience if turn == args.rounds - 1 else 0
                run = contenders.CONTENDERS[trainer]
                rounds[trainer].append(common.in_fresh_process(run, work, args.seconds, patience, cache))
                print(
                    f"{name}, {trainer}: {rounds[trainer][-1]['steps_per_second']:,.0f} steps/s", flush=True
                )
        share = common.in_fresh_process(contenders.rollout_share, work, cache)
    results = {}
    for trainer, runs in rounds.items():
        speed = common.spread([run["steps_per_second"] for run in runs])
        results[trainer] = runs[0] | {
            "steps_per_second": speed,
            "warm_start_seconds": runs[-1]["start_seconds"] if len(runs) > 1 else None,
            "seconds_to_target": runs[-1].get("seconds_to_target"),
        }
    results["ppo_jax"]["rollout_share"] = share
    return results


def ratio(results: dict[str, Any], trainer: str) -> float:
    return results[trainer]["steps_per_second"]["median"] / results["rejax"]["steps_per_second"]["median"]


def verdicts(platform: str, workloads: dict[str, Any]) -> list[tuple[bool, str]]:
    """Returns whether each target that was measured is met, and a sentence with its figures."""
    results = []
    for name, target in TARGETS.get(platform, {}).items():
        if name in workloads:
            times = ratio(workloads[name], "ppo_jax")
            results.append((times >= target, f"{name} is {times:.2f} times Rejax; the target is {target}."))
    if platform == "cpu" and "cpu" in workloads:
        ours, theirs = workloads["cpu"]["ppo_jax"], workloads["cpu"]["rejax"]
        share, start = ours["share_of_limit"], ours["start_seconds"] / theirs["start_seconds"]
        results += [
            (
                share >= LEAST_SHARE_OF_LIMIT,
                f"cpu reaches {share:.0%} of the limit; the target is {LEAST_SHARE_OF_LIMIT:.0%}.",
            ),
            (
                start <= MOST_COLD_START,
                f"a cold start takes {start:.2f} times Rejax's; the target is {MOST_COLD_START} at most.",
            ),
        ]
    return results


def _row(name: str, results: dict[str, Any], trainer: str) -> list[str]:
    def shown(key: str, form: str) -> str:
        return "-" if figures.get(key) is None else form.format(figures[key])

    figures = results[trainer]
    speed = {key: f"{x / 1000:,.0f}k" for key, x in figures["steps_per_second"].items()}
    return [
        f"`{name}`",
        trainer,
        "{median} ({low} to {high})".format(**speed),
        f"{ratio(results, trainer):.2f}",
        f"{shown('start_seconds', '{:.1f}')}, {shown('warm_start_seconds', '{:.1f}')} s",
        shown("device_mib" if figures["device_mib"] else "host_mib", "{:,} MiB"),
        shown("seconds_to_target", "{:.1f} s"),
        shown("rollout_share", "{:.0%}"),
        shown("share_of_limit", "{:.0%}"),
    ]


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads, machine = report["workloads"], report["machine"]
    figure = Figure((8, 0.9 + 1.15 * len(workloads)), dpi=110, layout="constrained")
    panels = figure.subplots(len(workloads), squeeze=False)[:, 0]
    for axes, (name, results) in zip(panels, workloads.items(), strict=True):
        low, median, high = (
            [r["steps_per_second"][key] / 1000 for r in results.values()] for key in ("low", "median", "high")
        )
        colors = ["#3a6ebe", *["#b4b9c2"] * (len(results) - 1)]
        axes.barh(list(results), median, color=colors)
        axes.hlines(range(len(results)), low, high, color="#2d3442")
        for place, trainer in enumerate(results):
            label = f"  {median[place]:,.0f}k, {ratio(results, trainer):.2f}x"
            axes.text(high[place], place, label, va="center")
        axes.set(xlim=(0, 1.22 * max(high)), xticks=[], ylim=(len(results) - 0.5, -0.5))
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    figure.suptitle(f"Env steps a second on {machine['device']}, {machine['processor']}")
    figure.supxlabel(versions, fontsize=8)
    figure.savefig(path)
    print(f"Wrote {path}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=8, help="of training in each round")
    add(
        "--patience", type=float, default=30, help="seconds allowed for reaching the target score; 0 skips it"
    )
    add("--no-sb3", action="store_true", help="leave Stable-Baselines3 out, although it is installed")
    add("--out", type=Path, default=common.RESULTS / "throughput.json", help="the chart goes beside it")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {min(unknown)}. The choices are: {', '.join(WORKLOADS)}.")
    if not importlib.util.find_spec("rejax"):
        parser.error('Rejax is not installed. Run: pip install ".[bench]"')
    trainers = ["ppo_jax", "rejax"]
    if importlib.util.find_spec("stable_baselines3") and not args.no_sb3:
        trainers.append("stable_baselines3")

    machine = common.machine()
    platform = machine["device"].split()[0]
    names = args.workloads or (ON_CPU if platform == "cpu" else ON_ACCELERATOR)
    workloads, limit = {}, 0.0
    for name in names:
        # A limit that was timed in a slow moment would flatter every trainer, so the best of several counts.
        limit = max(limit, common.in_fresh_process(contenders.arithmetic_limit))
        workloads[name] = measure(name, trainers, args)
    for name, results in workloads.items():
        for figures in results.values():
            flops = figures["steps_per_second"]["median"] * WORKLOADS[name].flops_per_step()
            figures["share_of_limit"] = flops / limit

    header = ["workload", "trainer", "steps/s", "x Rejax", "start: cold, warm", "peak memory", "to target"]
    rows = [_row(name, results, trainer) for name, results in workloads.items() for trainer in results]
    print(f"\n{machine['device']}, {machine['processor']}; limit {limit / 1e9:,.0f} GFLOP/s\n")
    print(common.table([*header, "rollout", "of limit"], rows))
    report = {"machine": machine, "flops_limit": limit, "workloads": workloads}
    common.write_json(args.out, report)
    draw(report, args.out.with_suffix(".png"))
    outcomes = verdicts(platform, workloads)
    for met, sentence in outcomes:
        print(f"{'Met' if met else 'MISSED'}: {sentence}")
    return 0 if all(met for met, _ in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
