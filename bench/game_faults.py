"""Trains the stand-in Unity game while it is killed ten times, beside the same run without a kill.

    python -m bench.game_faults [key.path=value ...] [--seeds 0 1 2] [--kills 10]

Settings are the defaults, but for the budget. The kills are SIGKILL from another thread, spread over the run.
The last model for the game then plays 1,000 episodes as the shipped game does. It exits with 1 unless each
killed run has finished, and the mean of their returns is within 5% of the others'.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import ppo_jax as pj
from bench import common, unity_game

TOTAL_STEPS, EPISODES, TOLERANCE = 50_000, 1000, 0.05


class Killer(pj.Callback):
    """Kills the newest copy of the game a random moment after each of `kills` equal parts of the run."""

    def __init__(self, kills: int, total_steps: int) -> None:
        self._due = [total_steps * (n + 1) / (kills + 2) for n in range(kills)]
        self._random = random.Random(0)
        self.killed: set[int] = set()
        self.last_row: Mapping[str, Any] = {}

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self.last_row = row
        if self._due and row["step"] >= self._due[0]:
            del self._due[0]
            threading.Timer(self._random.uniform(0, 0.1), self._kill).start()

    def _kill(self) -> None:
        games = [x for x in psutil.Process().children() if "--mlagents-port" in x.cmdline()]
        newest = max(games, key=psutil.Process.create_time)
        newest.kill()
        self.killed.add(newest.pid)


class Outcome(NamedTuple):
    status: str
    kills: int
    env_faults: int
    in_game: float
    seconds: float


def train(overrides: list[str], seed: int, kills: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        build, run = unity_game.write_build(Path(folder)), Path(folder, "run")
        settings = [f"env.id=unity:{build}", f"total_steps={TOTAL_STEPS}", *overrides, f"seed={seed}"]
        config = pj.load_config(None, settings)
        killer, began = Killer(kills, config.total_steps), time.perf_counter()
        result = pj.Trainer(None, config, run, callbacks=[killer]).run()
        seconds = time.perf_counter() - began
        options = unity_game.parser().parse_args(["--model", str(run / "policy.unity.onnx")])
        in_game = unity_game.infer(unity_game.Game(options), options, EPISODES)
    return Outcome(result.status, len(killer.killed), killer.last_row["env_faults"], in_game, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--kills", type=int, default=10)
    args = parser.parse_args()
    clean, killed = (
        [common.in_fresh_process(train, args.overrides, seed, kills) for seed in args.seeds]
        for kills in (0, args.kills)
    )
    rows = [
        [seed, x.kills, x.status, x.env_faults, f"{x.in_game:.3f}", f"{x.seconds:.0f}"]
        for outcomes in (clean, killed)
        for seed, x in zip(args.seeds, outcomes, strict=True)
    ]
    print(common.table(["Seed", "Kills", "Status", "env_faults", "Return in the game", "Seconds"], rows))
    expected, reached = (statistics.mean(x.in_game for x in outcomes) for outcomes in (clean, killed))
    has_survived = all((x.status, x.kills) == ("finished", args.kills) for x in killed)
    return int(not (has_survived and reached >= expected - TOLERANCE * abs(expected)))


if __name__ == "__main__":
    sys.exit(main())
