"""Trains envs that have no preset for a million steps, given nothing but their id, and scores each model.

    python -m bench.defaults [ENV ...] [key.path=value ...] [--seeds 0 1 2]

Overrides apply to every env, which is how to try other defaults. The exit status is 1 while any env is below
its reference.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime

from bench import common
from bench.scores import play_gymnasium

STEPS, EPISODES = 1_000_000, 10

# Where there is one, a published result of PPO: RL Zoo's tuned ones (on MuJoCo's v3 versions, and for
# BipedalWalker after five million steps), and CleanRL's for Humanoid.
REFERENCES: dict[str, float | None] = {
    "Walker2d-v4": 3479,
    "Ant-v4": 1327,
    "Swimmer-v4": 282,
    "BipedalWalker-v3": 288,
    "Humanoid-v4": 716,
    "Reacher-v4": None,
    "InvertedDoublePendulum-v4": None,
    "Pusher-v5": None,
    "LunarLanderContinuous-v3": None,
}


def score(env_id: str, seed: int, overrides: list[str]) -> float:
    """Returns the mean return of the final model, played with onnxruntime in Gymnasium's env."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"env.id={env_id}", f"total_steps={STEPS}", f"seed={seed}", *overrides]
        command = [sys.executable, "-m", "ppo_jax.train", *settings, "--run-dir", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        session = onnxruntime.InferenceSession(Path(folder, "policy.onnx"))
    return float(play_gymnasium(session, env_id, EPISODES).mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="ENV, key.path=value")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    overrides = [word for word in args.words if "=" in word]
    rows, is_behind = [], False
    for env_id in [word for word in args.words if "=" not in word] or REFERENCES:
        scores, reference = [score(env_id, seed, overrides) for seed in args.seeds], REFERENCES.get(env_id)
        is_behind |= reference is not None and statistics.fmean(scores) < reference
        rows.append([env_id, "; ".join(f"{x:,.1f}" for x in scores), f"{reference:,}" if reference else ""])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(common.table(["env", "by seed", "reference"], rows))
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main())
