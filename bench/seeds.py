"""The wall time of 16 seeds in one program, beside 16 separate runs and Rejax's vmapped seeds.

    python -m bench.seeds [--seeds 16] [--steps 500000]

Each is timed from the start of its process to its end, with an empty compile cache. The separate runs share
one, so only the first of them compiles. ppo_jax also writes each seed's logs, checkpoint and verified model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import common, contenders
from bench.workloads import Workload

WORK = Workload(128, 32)  # the cartpole preset's batch
TARGET = 2.5  # times the speed of Rejax's vmapped seeds


def ppo_jax(steps: int, commands: list[list[str]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps(WORK.settings() | {"total_steps": steps, "eval": {"enabled": False}}))
        options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": os.getcwd()}}
        began = time.monotonic()
        for words in commands:
            command = [sys.executable, "-m", "ppo_jax.train", str(config), *words]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **options)  # type: ignore[call-overload]
        return time.monotonic() - began


def rejax(steps: int, seeds: int) -> None:
    import jax

    algo = contenders.rejax_algorithm(WORK)

    def train(key: jax.Array) -> object:
        iterations = -(-steps // WORK.batch)
        return jax.lax.fori_loop(
            0, iterations, lambda _, state: algo.train_iteration(state), algo.init_state(key)
        )

    jax.block_until_ready(jax.jit(jax.vmap(train))(jax.random.split(jax.random.PRNGKey(0), seeds)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--steps", type=int, default=500_000, help="of each seed")
    parser.add_argument("--no-separate", action="store_true", help="leave the separate runs out")
    args = parser.parse_args()
    seconds = {"ppo_jax, together": ppo_jax(args.steps, [["--seeds", str(args.seeds)]])}
    began = time.monotonic()
    common.in_fresh_process(rejax, args.steps, args.seeds)
    seconds["Rejax, vmapped"] = time.monotonic() - began
    ours, theirs = seconds.values()
    if not args.no_separate:
        commands = [[f"seed={seed}"] for seed in range(args.seeds)]
        seconds["ppo_jax, one after another"] = ppo_jax(args.steps, commands)
    rows = [[name, f"{own:.0f} s", f"{own / ours:.2f}"] for name, own in seconds.items()]
    print(common.table([f"{args.seeds} seeds of {args.steps:,} steps", "wall time", "ratio"], rows))
    common.write_json(common.RESULTS / "seeds.json", {"machine": common.machine(), "seconds": seconds})
    met = theirs / ours >= TARGET
    print(f"{'Met' if met else 'MISSED'}: {theirs / ours:.2f} times Rejax; the target is {TARGET}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
