"""Checks that the reported score is true and the way of acting is right, and measures what that costs.

python -m bench.best [simulated] [luck] [sampling] [cost]
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import ppo_jax as pj
from bench.common import in_fresh_process, table
from bench.features import evaluate
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.run.scoring import EarlyStopping, Round, round_episodes
from ppo_jax.training.selection import Judge
from ppo_jax.utils.console import muted

ONE_ROUND = ("eval.confirm_episodes=0", "eval.sample=false")  # as in 0.1.0
ENVS = "bench/chance_envs.py"
SEEDS = range(5)


class Simulated(NamedTuple):
    """The best checkpoint of a simulated run."""

    true_mean: float
    reported: float
    covers: bool  # the reported interval holds the true mean


def simulate(chances: Sequence[float], config: pj.Config, random: np.random.Generator) -> Simulated:
    """Judges checkpoints that win an episode with known chances, by the trainer's own rules."""
    standing, best = EarlyStopping(), None
    for number, chance in enumerate(chances, 1):

        def play(which: Round, sampled: frozenset[str], chance: float = chance) -> dict[str, EpisodeStats]:
            wins = 1.0 * (random.random(round_episodes(config.eval, which)[1]) < chance)
            return {"agent": EpisodeStats(wins, np.ones(len(wins)), {})}

        verdict = Judge(config, ["agent"], play, standing).in_own_episodes(number == len(chances))
        score = verdict.score if verdict.standing else verdict.figures["episode_return"]
        standing = verdict.standing or standing
        if score is not None and (best is None or score >= best[0]):
            low, high = verdict.test.interval if verdict.test and verdict.test.interval else (np.nan, np.nan)
            best = (
                score,
                Simulated(chance, verdict.test.mean if verdict.test else score, low <= chance <= high),
            )
    assert best
    return best[1]


def simulated() -> bool:
    curves = {"all 0.4": [0.4] * 20, "0.3, but one of 0.7": [0.3] * 9 + [0.7] + [0.3] * 10}
    curves["rising to 0.7, then falling"] = [*np.linspace(0.1, 0.7, 12), *np.linspace(0.65, 0.3, 8)]
    rows, is_right = [], True
    for name, chances in curves.items():
        for confirm, sample in ((0, False), (40, "auto")):
            config = pj.Config(eval={"episodes": 10, "confirm_episodes": confirm, "sample": sample})
            random = np.random.default_rng(0)
            true, reported, covers = np.mean([simulate(chances, config, random) for _ in range(1000)], 0)
            rows.append(
                [name, confirm, f"{true:.3f}", f"{reported:.3f}", f"{covers:.1%}" if confirm else "-"]
            )
            is_right &= not confirm or (abs(reported - true) < 0.01 and covers > 0.92)
    print(table(["True means", "eval.confirm_episodes", "The best's", "Reported", "In the interval"], rows))
    return is_right


def _train(run: Path, *words: str) -> pj.Result:
    with muted(lambda text: None):
        return pj.Trainer(None, pj.load_config(None, [*words, "export.history=0"]), run).run()


def luck() -> bool:
    """Every run has an `eval.seed` of its own, so that their luck is independent."""
    words = ["total_steps=20480", "eval.episodes=10", "eval.every_steps=1024"]
    kinds = {
        "JAX": [f"env.id={ENVS}:Lottery"],
        "Gymnasium": [f"env.id={ENVS}:HostLottery", "env.workers=0"],
        "Exclusive": [f"env.id={ENVS}:HostLottery", "env.exclusive=true", "eval.episodes=100"],
    }
    rows, misses = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for kind, env in kinds.items():
            for rule, settings in {"one round": ONE_ROUND, "default": ()}.items():
                reported, later, inside = [], [], 0
                for seed in SEEDS:
                    run, seeds = Path(scratch, f"{kind}-{rule}-{seed}"), f"eval.seed={1000 * seed + 1000}"
                    result = _train(run, *words, *env, *settings, f"seed={seed}", seeds)
                    best = json.loads((run / f"checkpoints/{result.best_step}/checkpoint.json").read_text())
                    reported.append(result.best_test.mean if result.best_test else best["score"])
                    later.append(evaluate(run, "--step", "best", "--episodes", 4000)["episode_return"])
                    if result.best_test and (interval := result.best_test.interval):
                        inside += interval[0] <= later[-1] <= interval[1]
                misses += 0 if settings else len(SEEDS) - inside
                columns = (
                    " ".join(f"{x:.2f}" for x in xs) + f" ({np.mean(xs):.2f})" for xs in (reported, later)
                )
                rows.append([kind, rule, *columns, "-" if settings else f"{inside} of {len(SEEDS)}"])
    print(table(["Env", "Rule", "Reported (mean)", "Later, in 4,000 episodes", "In the interval"], rows))
    return misses <= 2  # of 15, which 95% intervals pass 24 times in 25


def sampling() -> bool:
    kinds = {
        "JAX": [f"env.id={ENVS}:Switchback"],
        "Gymnasium": [f"env.id={ENVS}:HostSwitchback", "env.workers=0"],
    }
    rows, is_right = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for kind, env in kinds.items():
            for seed in SEEDS[:3]:
                result = _train(
                    run := Path(scratch, f"{kind}-{seed}"), *env, "total_steps=5e4", f"seed={seed}"
                )
                default = evaluate(run, "--episodes", 1000)["episode_return"]
                likeliest = evaluate(run, "--episodes", 10, "--no-sample")["episode_return"]
                rows.append([kind, seed, result.test, f"{default:.1f}", f"{likeliest:.1f}"])
                is_right &= default > -14
    print(table(["Env", "Seed", "Reported", "evaluate", "evaluate --no-sample"], rows))
    return is_right


def _cpu_seconds(preset: str | None, words: Sequence[str]) -> tuple[float, float, float, int]:
    """Returns the process's CPU time in evaluations, in the training loop and in all, and the evaluations."""
    from ppo_jax.training import loop, runner

    spent = {"_evaluate": 0.0, "train_loop": 0.0}

    def timed(owner: object, name: str) -> mock._patch:
        function = getattr(owner, name)

        def call(*args: object) -> object:
            began, result = time.process_time(), function(*args)
            spent[name] += time.process_time() - began
            return result

        return mock.patch.object(owner, name, call)

    with (
        tempfile.TemporaryDirectory() as run,
        timed(loop.DispatchQueue, "_evaluate"),
        timed(runner, "train_loop"),
        muted(lambda text: None),
    ):
        pj.Trainer(None, pj.load_config(preset, words), run).run()
        count = len(Path(run, "eval.jsonl").read_text().splitlines())
    return spent["_evaluate"], spent["train_loop"], time.process_time(), count


def cost() -> bool:
    jobs = {
        "The preset cartpole": ("cartpole", []),
        "Gymnasium's CartPole, 500,000 steps": (None, ["env.id=gymnasium:CartPole-v1", "total_steps=5e5"]),
    }
    rows = []
    for name, (preset, words) in jobs.items():
        for rule, settings in {"one round": ONE_ROUND, "default": ()}.items():
            words_by_seed = ([*words, *settings, "env.workers=0", f"seed={seed}"] for seed in SEEDS[:3])
            *seconds, count = np.median([in_fresh_process(_cpu_seconds, preset, x) for x in words_by_seed], 0)
            rows.append([name, rule, int(count), *(f"{x:.2f}" for x in seconds)])
    print(table(["Run", "Rule", "Evaluations", "CPU seconds in them", "In training", "In all"], rows))
    return True


def main() -> int:
    parts = {part.__name__: part for part in (simulated, luck, sampling, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    return int(not all([parts[name]() for name in parser.parse_args().parts or parts]))


if __name__ == "__main__":
    sys.exit(main())
