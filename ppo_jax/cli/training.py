"""What the commands that train share: arguments, config and exit status."""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_jax.cli import common
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.utils.units import parse_duration

if TYPE_CHECKING:
    from ppo_jax.config.schema import Config
    from ppo_jax.run.callbacks import Result

TIME_LIMIT_STATUS = 75  # EX_TEMPFAIL: try again


def parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = common.parser(
        name,
        f"{description} Rerun the same command to continue.",
        usage="%(prog)s [CONFIG] [key.path=value ...] [options]",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 75 out of time with work left, 128+N signal N.",
    )
    add = parser.add_argument
    add(
        "settings", nargs="*", metavar="CONFIG, key.path=value", help="a YAML file or a preset, and overrides"
    )
    add("--run-dir", metavar="DIR", help="default: runs/<config name>-<digest of the settings>")
    add("--init-from", metavar="PATH", help="start at step 0 with the weights of a run or checkpoint")
    add("--time-limit", metavar="5h50m", help="stop early enough to have saved and exited by then")
    add(
        "--stop-at-step",
        metavar="N",
        type=common.whole_number,
        help="stop there, leaving schedules as they are",
    )
    add("--allow-changes", action="store_true", help="continue a run although its settings or its env differ")
    add(
        "--seeds",
        metavar="N",
        type=common.number_from(1, 1024),
        help="train N seeds in one program, from `seed` on",
    )
    return parser


def countdown(args: argparse.Namespace) -> Callable[[], float | None]:
    """Returns a function that gives the seconds left of the time limit, which runs from this call."""
    if args.time_limit is None:
        return lambda: None
    deadline = time.monotonic() + parse_duration(args.time_limit)
    return lambda: max(deadline - time.monotonic(), 1e-3)


def config(args: argparse.Namespace, more: Sequence[str] = ()) -> "Config":
    """Loads the command's config, with `more` overrides. The default is the run's own, or `cartpole`."""
    from ppo_jax.config.load import load_config
    from ppo_jax.envs.ids import refuse_unknown_name

    if args.run_dir == "":
        raise UsageError("--run-dir is empty. Give it a path, or leave it out.")
    source, overrides = common.config_and_overrides(args.settings)
    overrides += more
    if source is None:
        stored = Path(args.run_dir or "").expanduser() / "config.yaml"
        if args.run_dir and os.path.isfile(stored) and os.path.isfile(stored.with_name("run.json")):
            return load_config(str(stored), overrides)  # a finished run needs no env
    loaded = load_config(source, overrides)
    if source is None and loaded.env.id is None and not getattr(args, "resume_from", None):
        loaded = load_config("cartpole", overrides)
        if args.init_from:
            _refuse_default_env(args.init_from, loaded)
    refuse_unknown_name(loaded.env.id)
    return loaded


def _refuse_default_env(init_from: str, default: "Config") -> None:
    from ppo_jax.run.directory import CONFIG, find_checkpoint

    parent = find_checkpoint(init_from)
    if (trained_in := parent.record.env["env_id"]) != default.env.id:
        raise UsageError(
            f"--init-from takes a policy, and not its env, {trained_in}. Give env.id or a config. To keep "
            f"that run's env and settings, give {parent.path.parent.parent / CONFIG}."
        )


def exit_status(results: Sequence["Result"]) -> int:
    statuses = {result.status for result in results}
    if "time_limit" in statuses and not any(result.advanced for result in results):
        raise TrainingError(  # and not the status on which a job is requeued, which would go on for ever
            "The time limit came before anything new could be saved, and would at a rerun too. Give a longer "
            "--time-limit."
        )
    return TIME_LIMIT_STATUS if "time_limit" in statuses else 1 if statuses == {"failed"} else 0
