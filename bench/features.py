"""Whether behaviors, a curriculum, imitation and self-play each learn what they should, over three seeds.

    python -m bench.features [chase] [curriculum] [imitation] [self_play]

Every score is that of the exported models, on episodes that training never evaluated on.
"""

import argparse
import contextlib
import io
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ppo_jax as pj
from bench import common
from ppo_jax.__main__ import main as command
from ppo_jax.run.index import step_folders
from ppo_jax.run.logs import EVALUATIONS, read_rows

SEEDS = (0, 1, 2)


class Claim(NamedTuple):
    what: str
    by_seed: list[str]
    holds: bool


def quietly(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        if command([str(word) for word in words]):
            sys.exit(f"ppo-jax {words[0]} failed.")
    return said.getvalue()


def train(folder: Path, config: str, *overrides: str, seeds: tuple[int, ...] = SEEDS) -> list[Path]:
    runs = {folder / str(seed): pj.load_config(config, [*overrides, f"seed={seed}"]) for seed in seeds}
    with contextlib.redirect_stdout(io.StringIO()):
        pj.train_together(runs)
    return list(runs)


def train_alone(folder: Path, *words: str) -> Iterator[Path]:
    """Yields each seed's run as it ends. Unlike `train`, it takes any env, and shares no program."""
    for seed in SEEDS:
        quietly("train", *words, f"seed={seed}", "--run-dir", run := folder / str(seed))
        yield run


def evaluate(run: Path, *words: object) -> dict[str, Any]:
    return json.loads(quietly("evaluate", run, "--json", "--seed", 10_000, *words))


def returns(runs: list[Path]) -> list[float]:
    return [evaluate(run)["episode_return"] for run in runs]


def chase(folder: Path) -> Iterator[Claim]:
    runs = train(folder, "envs/chase.yaml")
    trained = [evaluate(run, "--episodes", 30)["behaviors"] for run in runs]
    for name, other in (("hunter", "runner"), ("runner", "hunter")):
        stand_in = [
            evaluate(run, "--episodes", 30, "--behavior", other, "--against", "random") for run in runs
        ]
        pairs = [
            (own[name], report["behaviors"][name]) for own, report in zip(trained, stand_in, strict=True)
        ]
        yield Claim(
            f"The {name}'s return, and a random stand-in's, against the trained {other}",
            [f"{own['episode_return']:.2f}, {random['episode_return']:.2f}" for own, random in pairs],
            all(own["confidence_interval"][0] > random["confidence_interval"][1] for own, random in pairs),
        )


def curriculum(folder: Path) -> Iterator[Claim]:
    taught = returns(train(folder / "taught", "envs/docking.yaml"))
    plain = returns(train(folder / "plain", "envs/docking.yaml", "curriculum=null"))
    shown = [f"{a:.0%}, {b:.0%}" for a, b in zip(taught, plain, strict=True)]
    yield Claim(
        "Dockings after 1M steps with the curriculum, and without",
        shown,
        min(taught) >= 0.9 > 0.1 >= max(plain),
    )


def imitation(folder: Path) -> Iterator[Claim]:
    config, file = "envs/forager.yaml", folder / "scripted.npz"
    quietly("record", "envs/forager.py:scripted", "--env", config, "--episodes", 30, "-o", file)
    with np.load(file) as demos:
        expert = float(demos["reward"].sum() / demos["ended"].sum())
    taught = f"imitation.demos={file}"
    cloned = returns(
        train(folder / "only", config, taught, "imitation.only=true", "total_steps=2e4", "env.num_envs=32")
    )
    yield Claim(
        f"Cloning alone: the share of the scripted forager's return of {expert:.1f}",
        [f"{own / expert:.0%}" for own in cloned],
        min(cloned) >= 0.9 * expert,
    )

    def steps(name: str, *overrides: str) -> list[float]:
        stopping = [
            "eval.every_steps=1",
            "eval.episodes=32",
            f"eval.stop_at_return={0.9 * expert}",
            "checkpoint.keep_best=0",
        ]
        rows = [
            read_rows(run / EVALUATIONS)[-1] for run in train(folder / name, config, *stopping, *overrides)
        ]
        return [row["step"] if row["episode_return"] >= 0.9 * expert else math.inf for row in rows]

    pairs = list(zip(steps("warm", taught), steps("cold"), strict=True))
    yield Claim(
        "Env steps to 90% of that return with a warm start, and without",
        [f"{warm:,}, {cold:,}" for warm, cold in pairs],
        all(2 * warm <= cold and warm < math.inf for warm, cold in pairs),
    )


def self_play(folder: Path) -> Iterator[Claim]:
    runs = train(folder, "envs/connect_four.yaml", "checkpoint.every_steps=1e5", "checkpoint.keep_last=99")
    games = [evaluate(run, "--episodes", 400) for run in runs]
    shares = [1 - own["losses"] / own["episodes"] for own in games]
    yield Claim(
        "Connect Four: wins and draws in 400 games against a random player",
        [f"{x:.1%}" for x in shares],
        min(shares) >= 0.95,
    )
    early = [next(p.name for p in step_folders(run / "checkpoints") if int(p.name) >= 1e5) for run in runs]
    games = [
        evaluate(run, "--episodes", 200, "--against", step, "--sample")
        for run, step in zip(runs, early, strict=True)
    ]
    yield Claim(
        "Wins to losses in 200 games against its own snapshot at 100k steps",
        [f"{own['wins']} to {own['losses']}" for own in games],
        all(own["confidence_interval"][0] > 0 for own in games),
    )


PARTS = {part.__name__: part for part in (chase, curriculum, imitation, self_play)}


def main(known: Mapping[str, Callable[[Path], Iterator[Claim]]], description: str) -> int:
    """Runs the parts that the command names, and prints their claims."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(known))
    if not set(parts := parser.parse_args().parts) <= set(known):
        parser.error(f"The parts are: {', '.join(known)}.")
    claims: list[Claim] = []
    for name in parts:
        with tempfile.TemporaryDirectory() as folder:
            claims += known[name](Path(folder))
    print(
        common.table(
            ["", *(f"seed {seed}" for seed in SEEDS)], [[claim.what, *claim.by_seed] for claim in claims]
        )
    )
    for claim in (claim for claim in claims if not claim.holds):
        print(f"MISSED: {claim.what}.")
    return 0 if all(claim.holds for claim in claims) else 1


if __name__ == "__main__":
    sys.exit(main(PARTS, __doc__))
