"""Trains Pendulum with a fault in one step of 10,000, and without, and scores each model in the sound env.

    python -m bench.faults [CASE ...] [--seeds 0 1 2]

It fails if a case's mean score is more than 5% below that of its kind of env without faults.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import common, flaky_envs, scores
from ppo_jax.run.logs import METRICS, read_rows

ALLOWED_LOSS = 0.05


def _gymnasium(**kwargs: object) -> list[str]:
    arguments = json.dumps({"name": "Pendulum-v1", **kwargs})
    return ["env.id=bench.flaky_envs:Flaky", f"env.kwargs={arguments}", "env.num_envs=64", "total_steps=1e6"]


CASES = {
    "gymnasium": _gymnasium(rate=0),
    **{f"gymnasium-{fault}": _gymnasium(faults=[fault]) for fault in flaky_envs.FAULTS},
    "jax": ["env.id=bench.flaky_envs:JaxPendulum", "env.params.rate=0"],
    "jax-nan": ["env.id=bench.flaky_envs:JaxPendulum"],
}


def trial(case: str, seed: int) -> tuple[float, int]:
    """Returns the score of the final model, and the faults of its training."""
    with tempfile.TemporaryDirectory() as run:
        words = ["pendulum", *CASES[case], f"seed={seed}", "--run-dir", run]
        done = subprocess.run([sys.executable, "-m", "ppo_jax.train", *words], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        faults = read_rows(Path(run, METRICS))[-1]["env_faults"]
        return scores.score(Path(run, "policy.onnx"), "Pendulum-v1")[0], faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    chosen = {name for case in args.cases or CASES for name in (case, case.partition("-")[0])}
    if unknown := chosen - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    means, rows, losses = {}, [], []
    for case in filter(chosen.__contains__, CASES):
        returns, faults = zip(*(trial(case, seed) for seed in args.seeds), strict=True)
        means[case] = statistics.fmean(returns)
        sound = means[case.partition("-")[0]]
        losses.append((sound - means[case]) / abs(sound))
        by_seed = "; ".join(f"{x:.1f}" for x in returns)
        rows.append([case, "; ".join(map(str, faults)), f"{means[case]:.1f}", by_seed, f"{-losses[-1]:+.1%}"])
        print(*rows[-1], flush=True)
    print(common.table(["Case", "Faults", "Score", "By seed", "Against none"], rows))
    return int(max(losses) > ALLOWED_LOSS)


if __name__ == "__main__":
    sys.exit(main())
