"""What periodic checkpoints and their exports cost training.

    python -m bench.stall [small] [5M] [--rounds 3]

Runs with and without them take turns. A machine's speed drifts by more than they cost, so the report also
gives the share of the processor's time that saving and exporting took, which bounds the loss on a CPU.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from typing import Any
from unittest import mock

from bench import common
from bench.workloads import WORKLOADS, Workload

# The hidden layers, and the seconds between saves.
CASES = {"small": ((64, 64), 5.0), "5M": ((1580, 1580), 30.0)}


def train(work: Workload, every: float | None, seconds: float) -> dict[str, Any]:
    import ppo_jax as pj
    from ppo_jax.cli import benchmark

    config = pj.Config(**work.settings(), checkpoint={"every_seconds": every})
    stopwatch, record = benchmark.time_training(config, seconds)
    return {"steps_per_second": stopwatch.steps_per_second(), **record["last_start"]}


def saving_seconds(work: Workload) -> float:
    """The processor time, on all threads, of one save with its export and pruning, while nothing trains."""
    import ppo_jax as pj
    from ppo_jax.cli import benchmark
    from ppo_jax.training.loop import DispatchQueue

    spent: list[float] = []
    finish = DispatchQueue.finish

    def only_save(queue: DispatchQueue, latest: Any) -> None:
        finish(queue, latest)
        assert queue._unsaved
        outcome, writers = queue._unsaved[0], queue._writers
        for step in range(outcome.step + 1, outcome.step + 9):
            while writers.checkpoints.unfinished() or writers.exports.unfinished():
                time.sleep(0.01)
            spent.append(time.process_time())
            queue._save(outcome._replace(step=step), latest.snapshots.__wrapped__()[0], only_if_best=False)

    with (
        mock.patch.object(DispatchQueue, "iterations_wanted", side_effect=[1, 0]),
        mock.patch.object(DispatchQueue, "finish", only_save),
    ):
        benchmark.time_training(pj.Config(**work.settings(), checkpoint={"keep_last": 1}), 1)
    return (spent[-1] - spent[0]) / (len(spent) - 1)


def measure(name: str, on_cpu: bool, rounds: int) -> dict[str, Any]:
    hidden, every = CASES[name]
    work = replace(WORKLOADS["cpu" if on_cpu else "standard"], hidden=hidden)
    if on_cpu and name == "5M":
        work = Workload(16, 16, 1, hidden)  # or one iteration would take minutes
    seconds = every * (4.1 if name == "small" else 2.1)
    runs: dict[float | None, list[dict[str, Any]]] = {None: [], every: []}
    for turn in range(rounds):
        for setting in (None, every)[:: -1 if turn % 2 else 1]:
            runs[setting].append(common.in_fresh_process(train, work, setting, seconds))
    off, on = ([run["steps_per_second"] for run in runs[setting]] for setting in (None, every))
    return {
        "every_seconds": every,
        "cost": common.spread([1 - a / b for a, b in zip(on, off, strict=True)]),
        "steps_per_second": statistics.median(off),
        "processor_seconds_per_save": common.in_fresh_process(saving_seconds, work),
        "longest_gap_seconds": {
            word: max(run["longest_gap_seconds"] for run in runs[setting])
            for word, setting in (("off", None), ("on", every))
        },
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="small|5M", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES):
        parser.error(f"The cases are: {', '.join(CASES)}.")
    machine = common.machine()
    results = {name: measure(name, machine["device"].startswith("cpu"), args.rounds) for name in args.cases}
    rows = [
        [
            name,
            f"{r['every_seconds']:g} s",
            "{median:.1%} ({low:.1%} to {high:.1%})".format(**r["cost"]),
            f"{r['processor_seconds_per_save']:.3f} s, "
            f"{r['processor_seconds_per_save'] / r['every_seconds']:.1%} of one core",
            ", ".join(f"{1000 * gap:.0f} ms" for gap in r["longest_gap_seconds"].values()),
        ]
        for name, r in results.items()
    ]
    print(
        common.table(["model", "every", "speed lost", "processor time a save", "longest gap: off, on"], rows)
    )
    common.write_json(common.RESULTS / "stall.json", {"machine": machine, "cases": results})
    return 0


if __name__ == "__main__":
    sys.exit(main())
