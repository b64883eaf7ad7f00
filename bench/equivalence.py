"""Whether the fast path learns as much from each env step as plain float32 with single rows shuffled.

    python -m bench.equivalence [--seeds 5]

A run's score is its training return averaged over all iterations: the area under its curve.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench import common
from bench.workloads import Workload

# 128 x 256 is the smallest batch that is shuffled in the largest blocks, so there blocks could harm most.
TASKS = {
    "CartPole-v1": (Workload(256, 128), 30, {}),
    "Pendulum-v1": (Workload(256, 128, env="Pendulum-v1"), 60, {"gamma": 0.95, "entropy_coef": 0}),
}
PLAIN = {"kernels": "xla", "precision": "float32", "ppo": {"shuffle_block": 1}}


def scores(task: str, changes: dict[str, Any], seeds: int) -> list[float]:
    import ppo_jax as pj
    from ppo_jax.cli import benchmark
    from ppo_jax.run.logs import METRICS, read_rows

    (work, iterations, ppo), found = TASKS[task], []
    config = pj.Config(**work.settings(), total_steps=iterations * work.batch, eval={"enabled": False})
    config = benchmark.changed(config, ppo=ppo | {"learning_rate": 2e-3})
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            pj.Trainer(None, benchmark.changed(config, seed=seed, **changes), folder).run()
            returns = [row["episode_return"] for row in read_rows(Path(folder, METRICS))]
        found.append(statistics.mean(x for x in returns if x is not None))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    rows, results, worse = [], {}, []
    for task in TASKS:
        fast, plain = (common.in_fresh_process(scores, task, changes, seeds) for changes in ({}, PLAIN))
        gains = [a - b for a, b in zip(fast, plain, strict=True)]
        gain, error = statistics.mean(gains), statistics.stdev(gains) / seeds**0.5
        results[task] = {"default": fast, "plain": plain}
        rows.append(
            [task, *(f"{statistics.mean(x):.1f}" for x in (fast, plain)), f"{gain:+.1f} ± {error:.1f}"]
        )
        worse += [task] * (gain < -2 * error)
    print(common.table(["env", "default", "float32, single rows", "difference ± standard error"], rows))
    common.write_json(common.RESULTS / "equivalence.json", {"machine": common.machine(), "scores": results})
    for task in worse:
        print(f"MISSED {task}: the default is worse by over two standard errors.")
    return 1 if worse else 0


if __name__ == "__main__":
    sys.exit(main())
