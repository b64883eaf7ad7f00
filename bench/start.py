"""Times a whole tiny run with a warm cache, and the refusal of a mistyped env id, against importing jax.

    python -m bench.start [--rounds 7] [--before FOLDER]

It exits with status 1 if a target is missed. Times are processor time, of all threads. The commands take
turns, and share a new cache and compiled bytecode, as in an installed package.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench import common

TRAIN = ("-m", "ppo_jax.train", "total_steps=4096")
BASELINE, RUN, REFUSAL, RUN_BEFORE = "import jax", "a tiny run", "a mistyped id", "a tiny run, before"
TARGETS = {RUN: 2.2, REFUSAL: 0.7}  # times the baseline
MAX_MIB = 440  # the tiny run's in release 0.1.0 where torch is not installed; --before replaces it


class Command(NamedTuple):
    words: tuple[str, ...]
    status: int = 0
    checkout: Path = Path(__file__).parents[1]


class Cost(NamedTuple):
    seconds: float
    mib: float


def measure(command: Command, scratch: Path) -> Cost:
    """Runs a command in a new folder, so that it starts a new run."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONPATH": str(command.checkout.resolve()),
    }
    with subprocess.Popen(
        [sys.executable, *command.words],
        cwd=tempfile.mkdtemp(dir=scratch),
        env=variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stderr
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != command.status:
        sys.exit(f"python {' '.join(command.words)} exited with status {process.returncode}:\n{errors}")
    return Cost(
        usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument(
        "--before", type=Path, metavar="FOLDER", help="another checkout, whose run is timed too"
    )
    args = parser.parse_args()
    commands = {
        BASELINE: Command(("-c", "import jax")),
        RUN: Command((*TRAIN, "env.id=CartPole-v1")),
        REFUSAL: Command((*TRAIN, "env.id=CartPol-v1"), status=2),
    }
    if args.before:
        commands[RUN_BEFORE] = commands[RUN]._replace(checkout=args.before)
    with tempfile.TemporaryDirectory() as scratch:
        _cold, *rounds = [
            {name: measure(command, Path(scratch)) for name, command in commands.items()}
            for _ in range(1 + args.rounds)
        ]

    def median(name: str, field: str) -> float:
        return statistics.median(getattr(costs[name], field) for costs in rounds)

    ratios = {name: median(name, "seconds") / median(BASELINE, "seconds") for name in commands}
    rows = [
        [
            name,
            f"{median(name, 'seconds'):.2f}",
            f"{ratio:.2f}",
            TARGETS.get(name, ""),
            f"{median(name, 'mib'):.0f}",
        ]
        for name, ratio in ratios.items()
    ]
    print(common.table(["command", "processor seconds", "ratio", "target", "peak MiB"], rows))
    max_mib = median(RUN_BEFORE, "mib") if args.before else MAX_MIB
    misses = [
        f"{name} takes over {most} times {BASELINE}" for name, most in TARGETS.items() if ratios[name] > most
    ]
    if median(RUN, "mib") > max_mib:
        misses.append(f"{RUN} takes over {max_mib:.0f} MiB")
    for miss in misses:
        print(f"Missed: {miss}.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
