"""`python -m ppo_jax.train`: trains with PPO. Rerun the command, and it continues."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_jax import cli
from ppo_jax.durations import parse_duration
from ppo_jax.errors import UsageError

if TYPE_CHECKING:
    from ppo_jax.config.schema import Config

TIME_LIMIT_STATUS = 75  # EX_TEMPFAIL: try again


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser(
        "train",
        "Train with PPO. Rerun the same command to continue the run.",
        usage="%(prog)s [CONFIG] [key.path=value ...] [options]",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 75 out of time with work left, 128+N signal N.",
    )
    add = parser.add_argument
    add(
        "settings", nargs="*", metavar="CONFIG, key.path=value", help="a YAML file or a preset, and overrides"
    )
    add("--run-dir", metavar="DIR", help="default: runs/<config name>-<digest of the settings>")
    add("--init-from", metavar="PATH", help="start at step 0 with the weights of a run or checkpoint")
    add(
        "--resume-from",
        metavar="PATH",
        help="continue another run's checkpoint, such as RUN/checkpoints/best",
    )
    add("--time-limit", metavar="5h50m", help="stop early enough to have saved and exited by then")
    add(
        "--stop-at-step", metavar="N", type=cli.whole_number, help="stop there, leaving schedules as they are"
    )
    add("--allow-changes", action="store_true", help="continue a run although its settings differ")
    add("--watch", action="store_true", help="also start the viewer, and print its address")
    add("--print-config", action="store_true", help="print every setting, resolved, and train nothing")
    return parser


def _config(args: argparse.Namespace) -> "Config":
    from ppo_jax.config.load import load_config

    source, overrides = cli.config_and_overrides(args.settings)
    if source is None:
        own = Path(args.run_dir or "").expanduser() / "config.yaml"
        if args.run_dir and os.path.isfile(own) and os.path.isfile(own.with_name("run.json")):
            source = str(own)
        elif not args.resume_from and load_config(None, overrides).env.id is None:
            source = "cartpole"
    return load_config(source, overrides)


@cli.command
def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    args = _parser().parse_intermixed_args(argv)
    seconds = None if args.time_limit is None else parse_duration(args.time_limit)
    if args.run_dir == "":
        raise UsageError("--run-dir is empty. Give it a path, or leave it out.")
    config = _config(args)

    from ppo_jax.trainer import Trainer

    if args.print_config:
        from ppo_jax.training.preview import settings_text

        print(
            settings_text(config, args.run_dir, args.init_from, args.resume_from, args.allow_changes), end=""
        )
        return 0
    from ppo_jax.watch.launcher import Launcher

    result = Trainer(
        None,
        config,
        args.run_dir,
        callbacks=[Launcher()] if args.watch else [],
        init_from=args.init_from,
        resume_from=args.resume_from,
        allow_changes=args.allow_changes,
        time_limit=seconds and max(seconds - (time.monotonic() - began), 1e-3),
        stop_at_step=args.stop_at_step,
    ).run()
    return TIME_LIMIT_STATUS if result.status == "time_limit" else 0


if __name__ == "__main__":
    sys.exit(cli.as_process(main))
