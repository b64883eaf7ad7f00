"""What every command shares: its arguments, and errors as messages and exit statuses."""

import argparse
import contextlib
import faulthandler
import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ppo_jax.cli.pipes import ignoring_closed_pipes
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.training.signals import exit_at_once_on_signals, skip_exit_handlers
from ppo_jax.utils import variables

MAX_EPISODES = 100_000


Main = Callable[[Sequence[str] | None], int]


def command(main: Main) -> Callable[..., int]:
    """Decorates a `main(argv) -> exit status`, so that our errors print one message and no traceback."""

    @functools.wraps(main)
    @ignoring_closed_pipes()
    def guarded(argv: Sequence[str] | None = None) -> int:
        if not faulthandler.is_enabled():
            faulthandler.enable(2)  # an env that crashes in this process then shows where
        try:
            return main(argv)
        except (UsageError, TrainingError) as error:
            logging.getLogger("ppo_jax").debug("the command failed", exc_info=True)
            if not error.already_told:
                print(f"error: {variables.hidden(str(error))}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            return 130

    return guarded


def as_process(main: Callable[[], int]) -> int:
    """Runs a command that trains, as the process's whole work."""
    exit_at_once_on_signals()
    try:
        status = main()
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        status = stop.code
    if skip_exit_handlers.is_set():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
    return status


def parser(name: str, description: str, **options: Any) -> argparse.ArgumentParser:
    """Returns a parser that takes no abbreviations, which a later flag could make ambiguous."""
    return argparse.ArgumentParser(f"ppo-jax {name}", description=description, allow_abbrev=False, **options)


def whole_number(text: str) -> int:
    """Parses an argument that is an integer, also if written as `1e6`."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(text) if text.isdigit() else int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def number_from(low: int, high: int) -> Callable[[str], int]:
    """Returns a parser for an integer argument from `low` to `high`."""

    def within(text: str) -> int:
        if not low <= (number := whole_number(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range. Give a number from {low} to {high:,}")
        return number

    return within


def add_sample_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="draw actions as in training, or take the most likely ones; default: as the model was scored",
    )


def add_model_arguments(
    parser: argparse.ArgumentParser, episodes: int | None = None, seed: int | None = 1
) -> None:
    """Adds the arguments of the commands that play a model. With `episodes`, also those for a report.

    Args:
        seed: The default of `--seed`, or None if the command chooses it later.
    """
    add = parser.add_argument
    add("source", metavar="RUN_OR_ONNX", help="a run directory or an .onnx file")
    add("overrides", nargs="*", default=[], metavar="env.key=value", help="such as env.params.gravity=5")
    add("--env", metavar="ID", help="play in this env, or a config file's, and not the one of training")
    add("--behavior", metavar="NAME", help="for a run with several")
    default = "one that training's evaluations did not play" if seed is None else seed
    add("--seed", type=number_from(0, 2**32 - 1), default=seed, metavar="S", help=f"default: {default}")
    if episodes:
        count = number_from(1, MAX_EPISODES)
        add("--episodes", type=count, default=episodes, metavar="N", help="default: %(default)s")
        add("--step", metavar="N|latest|best", help="for a run; default: latest")
        add("--json", action="store_true", help="print one JSON object")


def config_and_overrides(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """Separates the CONFIG argument from `key.path=value`, in any order."""
    sources = [word for word in words if "=" not in word or os.path.isfile(word)]
    if len(sources) > 1:
        raise UsageError(
            f"Both {sources[0]} and {sources[1]} were taken for the config. "
            "Give one, and write overrides as key.path=value with no spaces."
        )
    return next(iter(sources), None), [word for word in words if word not in sources]
