"""`python -m ppo_jax.train` trains with PPO. Rerun the command, and it continues."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppo_jax.cli import common, multihost, training
from ppo_jax.errors import UsageError
from ppo_jax.utils import process

if TYPE_CHECKING:
    from ppo_jax.config.schema import Config


def _parser() -> argparse.ArgumentParser:
    parser = training.parser("train", "Train with PPO.")
    add = parser.add_argument
    add(
        "--resume-from",
        metavar="PATH",
        help="continue another run's checkpoint, such as RUN/checkpoints/best",
    )
    add("--watch", action="store_true", help="also start the viewer, and print its address")
    add("--print-config", action="store_true", help="print every setting, resolved, and train nothing")
    multihost.add_arguments(parser)
    return parser


def _resolved_settings(config: "Config", args: argparse.Namespace) -> str:
    """Returns the settings that the command would train with, as YAML. It builds any env but a game."""
    from ppo_jax.config.load import dump_config
    from ppo_jax.training.builder import open_run_env
    from ppo_jax.training.env_changes import locate
    from ppo_jax.training.env_settings import checked_config
    from ppo_jax.training.plan import make_plan
    from ppo_jax.training.request import RunRequest
    from ppo_jax.utils.console import warn

    request = RunRequest.of(None, config, args.run_dir, args.init_from, args.resume_from, args.allow_changes)
    plan = make_plan(locate(request))
    with contextlib.closing(open_run_env(request.env, plan, launches=False)) as env:
        if not env.info.behaviors:
            warn("The game was not launched, so the sizes that depend on its agents are still null.")
        return dump_config(checked_config(env.info, plan.config))


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    seconds = training.countdown(args)
    with process.loading_libraries():
        config = training.config(args)
    if args.print_config:
        print(_resolved_settings(config, args), end="")
        return 0
    if args.seeds:
        if args.resume_from or args.watch or multihost.is_asked_for(args):
            raise UsageError(
                "--seeds takes neither --resume-from, --watch nor several hosts. Each seed is an ordinary "
                "run, which you can branch or watch by its own directory."
            )
        from ppo_jax.sweeps import command

        load = functools.partial(training.config, args)
        return training.exit_status(command.run(args, load, [], None, seconds))
    multihost.connect(args)

    with process.loading_libraries():
        from ppo_jax.training.trainer import Trainer
        from ppo_jax.watch.launcher import Launcher

    trainer = Trainer(
        None,
        config,
        args.run_dir,
        callbacks=[Launcher()] if args.watch else [],
        init_from=args.init_from,
        resume_from=args.resume_from,
        allow_changes=args.allow_changes,
        time_limit=seconds(),
        stop_at_step=args.stop_at_step,
    )
    return training.exit_status([trainer.run()])


if __name__ == "__main__":
    sys.exit(common.as_process(main))
