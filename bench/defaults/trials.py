"""Trains a task's seeds and scores their models, in a folder from which a later command continues."""

import contextlib
import io
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench import common
from bench.defaults.tasks import Task

_EVALUATION_SEED = 10_000_000  # apart from the episodes that training evaluates on


class Trial(NamedTuple):
    """One seed of one task.

    Attributes:
        score: The final model's mean return, acting as it does by default.
        seconds: Of training, without the start. Seeds that train together share theirs equally.
    """

    task: str
    seed: int
    score: float
    seconds: float


class Candidate(NamedTuple):
    """The defaults under test: those of this checkout or another, with any overrides."""

    overrides: list[str]
    checkout: str | None


def _result_file(folder: Path, task: Task, seed: int) -> Path:
    return folder / f"{task.name}.{seed}.json"


def finished(folder: Path, task: Task, seeds: Sequence[int]) -> list[Trial]:
    files = (_result_file(folder, task, seed) for seed in seeds)
    return [Trial(**json.loads(file.read_bytes())) for file in files if file.exists()]


def missing(folder: Path, task: Task, seeds: Sequence[int]) -> list[list[int]]:
    """Returns the seeds that have no result yet, in the groups that train together."""
    left = [seed for seed in seeds if not _result_file(folder, task, seed).exists()]
    return [left] if left and task.trains_together else [[seed] for seed in left]


def complete(folder: Path, candidate: Candidate, task: Task, seeds: Sequence[int]) -> None:
    """Trains or continues a run for each seed, and scores it. A run is deleted once it has a result."""
    runs = {seed: folder / "runs" / f"{task.name}.{seed}" for seed in seeds}
    common.in_fresh_process(_train, candidate, task, runs)
    for trial in common.in_fresh_process(_score, task, runs):
        partial = runs[trial.seed] / "result.json"
        partial.write_text(json.dumps(trial._asdict()), encoding="utf-8")
        partial.replace(_result_file(folder, task, trial.seed))
        shutil.rmtree(runs[trial.seed])
        print(f"{task.name}, seed {trial.seed}: {trial.score:.5g} in {trial.seconds:.0f} s", flush=True)


def _train(candidate: Candidate, task: Task, runs: dict[int, Path]) -> None:
    """It uses only the public API, which another checkout has too."""
    if candidate.checkout:
        sys.path.insert(0, candidate.checkout)
    import ppo_jax as pj

    assert Path(pj.__file__).is_relative_to(candidate.checkout or pj.__file__), "another one was imported"
    # One core is the unit here, so that several tasks can run side by side.
    settings = [*task.overrides(), "env.workers=0", *candidate.overrides]
    configs = {path: pj.load_config(None, [*settings, f"seed={seed}"]) for seed, path in runs.items()}
    with contextlib.redirect_stdout(io.StringIO()):
        if len(configs) > 1:
            results = pj.train_together(configs)
            if failed := [str(result.run_dir) for result in results if result.status != "finished"]:
                raise RuntimeError(f"These runs failed, and their logs say why: {', '.join(failed)}")
        else:
            ((path, config),) = configs.items()
            pj.Trainer(None, config, path).run()


def _score(task: Task, runs: dict[int, Path]) -> list[Trial]:
    from ppo_jax import evaluate
    from ppo_jax.run.directory import RunDirectory

    trials = []
    for seed, path in runs.items():
        last = RunDirectory.open(path).checkpoint("latest")
        words = [path, "--step", last.step, "--episodes", task.episodes, "--seed", _EVALUATION_SEED, "--json"]
        with contextlib.redirect_stdout(printed := io.StringIO()):
            if evaluate.main(list(map(str, words))):
                raise RuntimeError(f"{path} could not be scored. Delete it to train it anew.")
        report = json.loads(printed.getvalue())
        trials.append(
            Trial(task.name, seed, report["episode_return"], last.record.elapsed_seconds / len(runs))
        )
    return trials
