"""Checks over three seeds that each reward signal learns what plain PPO does not.

python -m bench.rewards
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.features import quietly, returns, train


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder, solved = Path(scratch), {}
        for name, rewards in {"plain": "null", "rnd": "{rnd: {}}", "curiosity": "{curiosity: {}}"}.items():
            solved[name] = returns(
                train(folder / name, "envs/maze.yaml", "rewards=null", f"rewards={rewards}")
            )
            print(f"Maze, {name}: {solved[name]}", flush=True)

        config, file = "envs/forager.yaml", folder / "scripted.npz"
        quietly("record", "envs/forager.py:scripted", "--env", config, "--episodes", 30, "-o", file)
        with np.load(file) as demos:
            expert = float(demos["reward"].sum() / demos["ended"].sum())
        gail = [f"rewards.gail.demos={file}", "rewards.gail.use_actions=true", "rewards.extrinsic.strength=0"]
        shares = [x / expert for x in returns(train(folder / "gail", config, *gail, "total_steps=1e6"))]
        print(
            f"Forager, GAIL alone, as a share of the scripted return of {expert:.1f}: {np.round(shares, 2)}"
        )
    explores = max(solved["plain"]) == 0 and min(solved["rnd"] + solved["curiosity"]) == 1
    return int(not (explores and min(shares) >= 0.9))


if __name__ == "__main__":
    sys.exit(main())
