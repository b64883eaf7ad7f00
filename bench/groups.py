"""Whether the group critic learns what each agent's own cannot, and never less, over three seeds.

    python -m bench.groups [dungeon] [unity] [simple_spread]

Every score is that of the last exported model.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench import features, unity_game
from bench.features import Claim

CRITICS = {"auto": "the group critic", "own": "own critics"}


def _escapes(what: str, shares: dict[str, list[float]]) -> Iterator[Claim]:
    for critic, name in CRITICS.items():
        holds = min(shares[critic]) >= 0.9 if critic == "auto" else max(shares[critic]) < 0.5
        yield Claim(f"{what}: escapes with {name}", [f"{share:.1%}" for share in shares[critic]], holds)


def dungeon(folder: Path) -> Iterator[Claim]:
    shares = {}
    for critic in CRITICS:
        runs = features.train(folder / critic, "envs/dungeon.yaml", f"ppo.critic={critic}")
        shares[critic] = [features.evaluate(run, "--episodes", 1000)["env/escapes"] for run in runs]
    return _escapes("`envs/dungeon.py`, 500,000 steps", shares)


def unity(folder: Path) -> Iterator[Claim]:
    """The game itself plays the model, as it would when shipped."""
    build, shares = unity_game.write_build(folder, "bench.unity_dungeon"), {}
    for critic in CRITICS:
        settings = (
            f"env.id=unity:{build}",
            "total_steps=5e4",
            "ppo.rollout_steps=2048",
            f"ppo.critic={critic}",
        )
        runs = features.train_alone(folder / critic, *settings)
        played = (subprocess.check_output([build, "--model", run / "policy.unity.onnx"]) for run in runs)
        shares[critic] = list(map(json.loads, played))
    return _escapes("The stand-in Unity game, 50,000 decisions", shares)


def simple_spread(folder: Path) -> Iterator[Claim]:
    """Its `state()` turns the group critic on. A plain shared critic is at its worst in short runs."""
    for steps in (30_000, 100_000):
        returns = {}
        for critic in CRITICS:
            settings = (
                "env.id=mpe2.simple_spread_v4:parallel_env",
                f"total_steps={steps}",
                f"ppo.critic={critic}",
            )
            runs = features.train_alone(folder / f"{critic}-{steps}", *settings)
            returns[critic] = [features.evaluate(run, "--episodes", 300)["episode_return"] for run in runs]
        holds = np.mean(returns["auto"]) >= np.mean(returns["own"]) - np.std(returns["own"], ddof=1)
        for critic, name in CRITICS.items():
            what = f"mpe2's simple_spread, {steps:,} steps: the return with {name}"
            yield Claim(what, [f"{x:.1f}" for x in returns[critic]], bool(holds))


if __name__ == "__main__":
    sys.exit(features.main({part.__name__: part for part in (dungeon, unity, simple_spread)}, __doc__))
