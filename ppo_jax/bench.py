"""`ppo-jax bench` times a config over a range of env counts, and recommends one."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from ppo_jax.cli import common, training
from ppo_jax.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(
        "bench",
        "Time the trainer on a config at several values of env.num_envs, and recommend one.",
        usage="%(prog)s [CONFIG] [key.path=value ...] [options]",
    )
    add = parser.add_argument
    add("settings", nargs="*", metavar="CONFIG, key.path=value", help="as for train")
    add("--envs", metavar="N,N,...", type=_counts, help="default: powers of 4, until the speed stops rising")
    add("--seconds", type=float, default=3.0, metavar="S", help="of training at each count (default: 3)")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run_dir=None)
    return parser


def _counts(text: str) -> list[int]:
    counts = sorted({common.whole_number(part) for part in text.split(",")})
    if counts[0] < 1:
        raise argparse.ArgumentTypeError("an env count starts at 1")
    return counts


def _line(trial: dict[str, Any]) -> str:
    if "refused" in trial:
        return f"{trial['num_envs']:>8,}  {trial['refused']}"
    return (
        f"{trial['num_envs']:>8,}  {trial['steps_per_second']:>12,.0f}  {trial['iterations']:>10,}  "
        f"{trial['start_seconds']:>7.1f}"
    )


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if not 0 < args.seconds <= 3600:
        raise UsageError(f"--seconds is {args.seconds:g}. Give a number above 0, up to 3600.")

    config = training.config(args)

    from ppo_jax.cli import benchmark
    from ppo_jax.utils import devices

    trials: list[dict[str, Any]] = []
    for trial in benchmark.time_env_counts(config, args.envs, args.seconds):
        if not args.json:
            if not trials:
                print(f"On {devices.describe()}:\n    envs       steps/s  iterations  start/s")
            print(_line(trial), flush=True)
        trials.append(trial)
    count, reason = benchmark.recommend(trials)
    report = {"device": devices.describe(), "trials": trials, "recommended": count, "reason": reason}
    print(json.dumps(report) if args.json else f"Use env.num_envs={count}: {reason}.")
    return 0


if __name__ == "__main__":
    sys.exit(common.as_process(main))
