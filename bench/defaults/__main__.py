"""Trains a suite of envs given nothing but their ids and budgets, and reports how well the defaults learn.

    python -m bench.defaults [TASK or FAMILY ...] [key.path=value ...] [--name NAME] [--baseline NAME]

Overrides apply to every task, which is how to try other defaults. Stop it at any time: the same command
continues. After a change to the code, give a new --name. The exit status is 1 while a target is missed.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import common
from bench.defaults import report, trials
from bench.defaults.tasks import REPORTED_SEEDS, TASKS, TUNING_SEEDS, Task
from bench.defaults.trials import Candidate
from ppo_jax import UsageError, load_config

FOLDER = common.RESULTS / "defaults"

Plan = dict[Task, Sequence[int]]  # the seeds of each task


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    families = " ".join(dict.fromkeys(task.family for task in TASKS))
    add("words", nargs="*", metavar="TASK, FAMILY, key.path=value", help=f"families: {families}")
    add("--name", default="defaults", help=f"of the results, which are kept in {FOLDER}/NAME")
    add("--baseline", metavar="NAME", help="compare with the results of this name")
    add("--final", action="store_true", help="use the reported seeds, and the envs that are set aside too")
    add("--seeds", type=int, metavar="N", help="at most so many for each task")
    add("--checkout", type=Path, metavar="FOLDER", help="train with another version of ppo_jax")
    add("--jobs", type=int, default=1, metavar="N", help="tasks side by side, which share out the cores")
    add("--report", action="store_true", help="train nothing, and show the results so far")
    return parser


def _plan(names: Sequence[str], is_final: bool, most_seeds: int | None) -> Plan:
    def is_named(task: Task, name: str) -> bool:
        return name in (task.name, task.name.partition("-")[0], task.family)

    tasks = [task for task in TASKS if is_final or not task.is_held_out]
    for name in names:
        if not any(is_named(task, name) for task in tasks):
            if any(is_named(task, name) for task in TASKS):
                raise UsageError(f"{name} is set aside from tuning, so it runs only with --final.")
            raise UsageError(f"{name} is no task or family. The tasks: {' '.join(x.name for x in tasks)}")
    seeds = (REPORTED_SEEDS if is_final else TUNING_SEEDS)[:most_seeds]
    chosen = [task for task in tasks if not names or any(is_named(task, name) for name in names)]
    return {task: seeds[: task.seeds] for task in chosen}


def _claim(folder: Path, candidate: Candidate) -> None:
    """Keeps the results of different candidates from being mixed under one name."""
    file = folder / "candidate.json"
    if not candidate.checkout:
        load_config(None, candidate.overrides)
    if not any(folder.glob("*.*.json")) and not any(folder.glob("runs/*")):
        common.write_json(file, candidate._asdict())
    elif (stored := Candidate(**json.loads(file.read_bytes()))) != candidate:
        words = " ".join([*stored.overrides, *[f"--checkout {stored.checkout}"] * bool(stored.checkout)])
        raise UsageError(f"{folder} has results of {words or 'no overrides'}. Give that, or another --name.")


def _train(folder: Path, candidate: Candidate, plan: Plan, jobs: int) -> None:
    cores = queue.SimpleQueue[list[int]]()
    if can_pin := hasattr(os, "sched_setaffinity"):
        usable = sorted(os.sched_getaffinity(0))
        jobs = min(jobs, len(usable))
        for job in range(jobs):
            cores.put(usable[job::jobs])

    def pin() -> None:  # the thread, and so the processes that it starts
        os.sched_setaffinity(0, cores.get())

    groups = [(task, group) for task, seeds in plan.items() for group in trials.missing(folder, task, seeds)]
    pool = concurrent.futures.ThreadPoolExecutor(jobs, initializer=pin if can_pin else None)
    try:
        for future in [pool.submit(trials.complete, folder, candidate, *group) for group in groups]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _results(name: str, plan: Plan) -> report.Results:
    found = {task: trials.finished(FOLDER / name, task, seeds) for task, seeds in plan.items()}
    return {task: x for task, x in found.items() if x}


def main() -> int:
    args = (parser := _parser()).parse_intermixed_args()
    if min(args.jobs, 1 if args.seeds is None else args.seeds) < 1:
        parser.error("--jobs and --seeds must be at least 1.")
    if args.checkout and not (args.checkout / "ppo_jax").is_dir():
        parser.error(f"{args.checkout} has no folder ppo_jax. Give the root of a checkout.")
    plan = _plan([word for word in args.words if "=" not in word], args.final, args.seeds)
    baseline = _results(args.baseline, plan) if args.baseline else {}
    if args.baseline and not baseline:
        parser.error(
            f"{FOLDER / args.baseline} has no results of these tasks and seeds. Run that name first."
        )
    if not args.report:
        checkout = args.checkout and str(args.checkout.resolve())
        candidate = Candidate([word for word in args.words if "=" in word], checkout)
        _claim(FOLDER / args.name, candidate)
        _train(FOLDER / args.name, candidate, plan, args.jobs)
    if not (results := _results(args.name, plan)):
        parser.error(f"{FOLDER / args.name} has no results of these tasks and seeds.")
    misses = report.misses(results, baseline)
    print(report.table(results, baseline), *report.summary(results, baseline), sep="\n")
    report.chart(
        {args.name: results} | ({args.baseline: baseline} if baseline else {}),
        chart := FOLDER / args.name / "chart.png",
    )
    print(f"Wrote {chart}", *(f"MISSED {miss}." for miss in misses), sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        _parser().error(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
