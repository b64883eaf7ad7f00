"""Finds the usual mistakes in a custom env, and says how to fix each."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppo_jax.cli import common
from ppo_jax.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from ppo_jax.config.schema import Config
    from ppo_jax.envs.checker import EnvFinding

MAX_STEPS = 10_000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ppo-jax check",
        description=__doc__,
        epilog="Exit status: 0 if clean or with warnings only, 1 if errors were found, 2 for bad input.",
    )
    parser.add_argument(
        "env",
        metavar="ENV_ID",
        help="path/file.py:Name, pkg.mod:Name, any other env id, or a config's .yaml file",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key.path=value",
        help="settings, such as env.kwargs.size=8, env.params.gravity=5 or seed=1",
    )
    parser.add_argument(
        "--steps", type=int, default=1000, metavar="N", help="random steps per env (default: %(default)s)"
    )
    return parser


def _find_mistakes(config: "Config", steps: int, is_config_file: bool) -> "list[EnvFinding]":
    """Returns the env's mistakes, or else what `train` would refuse or warn of.

    A mistake in a config file is raised, as bad input.
    """
    from ppo_jax.envs.checker import EnvCheckError, EnvFinding, check_opened
    from ppo_jax.envs.host.checks import EnvMistake
    from ppo_jax.envs.identity.examiner import examiner_of
    from ppo_jax.envs.opener import ForTraining, open_env
    from ppo_jax.training import env_advice
    from ppo_jax.training.build import check_training
    from ppo_jax.utils.console import muted

    purpose, findings, warnings = ForTraining(config), list[EnvFinding](), list[str]()
    in_this_process = config.env.model_copy(update={"workers": 0})
    try:
        with muted(warnings.append), contextlib.ExitStack() as opened:
            examiner = examiner_of(purpose.source, config)
            with examiner.watching_env():
                env = opened.enter_context(contextlib.closing(open_env(in_this_process, purpose)))
            warnings += env.info.warnings
            findings = check_opened(env, steps, config.seed)
            if not any(finding.severity == "error" for finding in findings):
                try:
                    check_training(env.info, config)
                except UsageError as error:
                    if is_config_file:
                        raise
                    return [*findings, EnvFinding("error", str(error))]
                examiner.note_opened(env.info)
                warnings += env_advice.warnings(env.info, config, examiner.keeps_state)
    except EnvCheckError as error:
        findings = [EnvFinding("error", problem) for problem in error.problems]
    except (EnvMistake, TrainingError) as error:
        findings = [EnvFinding("error", str(error))]
    return findings + [EnvFinding("warning", text) for text in dict.fromkeys(warnings)]


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if not 1 <= args.steps <= MAX_STEPS:
        raise UsageError(f"--steps is {args.steps}. Give a number from 1 to {MAX_STEPS:,}.")

    # Imported late, so that --help does not wait for jax.
    from ppo_jax.config.load import load_config
    from ppo_jax.envs import registry
    from ppo_jax.inference.env_config import without_normalizers
    from ppo_jax.run.changes import with_settings

    args.env = args.env.removeprefix("env.id=")  # the form that `train` takes
    is_config = args.env.lower().endswith((".yaml", ".yml"))
    config = load_config(args.env if is_config else None, args.overrides)
    config, notes = without_normalizers(
        config if is_config else with_settings(config, {"env": {"id": args.env}})
    )
    for note in notes:
        print(note)
    findings = _find_mistakes(config, args.steps, is_config)
    for finding in findings:
        print(finding)
    errors = sum(finding.severity == "error" for finding in findings)
    counts = {"error": errors, "warning": len(findings) - errors}
    summary = ", ".join(f"{count} {word}{'s' * (count > 1)}" for word, count in counts.items() if count)
    print(f"{registry.env_name(str(config.env.id))}: {summary or 'no problems found'}.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
