"""Finds the usual mistakes in a custom env, and says how to fix each."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppo_jax.cli import common
from ppo_jax.errors import UsageError

if TYPE_CHECKING:
    from ppo_jax.config.schema import Config, EnvConfig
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


def _check_env(settings: "EnvConfig", steps: int, seed: int) -> "list[EnvFinding]":
    """Builds the env, and runs the checker for its kind: JAX or host."""
    from ppo_jax.envs import checker, registry
    from ppo_jax.envs.base import Env
    from ppo_jax.envs.batched.vector import NotSingle
    from ppo_jax.envs.checker import host as host_checker
    from ppo_jax.envs.params import resolve_params

    try:
        env = registry.make_env(settings)
    except NotSingle:
        return host_checker.check_batched(settings, steps, seed)
    except checker.EnvCheckError as error:  # building a multi-agent env already traces it
        return [checker.EnvFinding("error", problem) for problem in error.problems]
    if not isinstance(env, Env):
        env.close()
        return host_checker.check(settings, steps, seed)
    params = resolve_params(env, settings.params)
    return checker.check(env, params, max_episode_steps=settings.max_episode_steps, steps=steps, seed=seed)


def _check_training(config: "Config", is_config_file: bool) -> "list[EnvFinding]":
    """Returns what `train` would refuse or warn of. A mistake in a config file is raised, as bad input."""
    from ppo_jax.envs.checker import EnvFinding
    from ppo_jax.envs.source import EnvSource
    from ppo_jax.training import env_advice
    from ppo_jax.training.build import check_training
    from ppo_jax.training.envs import open_env
    from ppo_jax.utils.console import muted

    source, warnings = EnvSource(), list[str]()
    try:
        with muted(warnings.append), contextlib.closing(open_env(source, config)) as env:
            check_training(env, config)
    except UsageError as error:
        if is_config_file:
            raise
        return [EnvFinding("error", str(error))]
    warnings += env_advice.warnings(
        env, config, None if "env_batched" in env.metadata else source.identity(config)
    )
    return [EnvFinding("warning", text) for text in warnings]


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if not 1 <= args.steps <= MAX_STEPS:
        raise UsageError(f"--steps is {args.steps}. Give a number from 1 to {MAX_STEPS:,}.")

    # Imported late, so that --help does not wait for jax.
    from ppo_jax.config.load import load_config
    from ppo_jax.envs import registry
    from ppo_jax.run.changes import with_settings
    from ppo_jax.training import env_advice

    args.env = args.env.removeprefix("env.id=")  # the form that `train` takes
    is_config = args.env.lower().endswith((".yaml", ".yml"))
    config = load_config(args.env if is_config else None, args.overrides)
    config, notes = env_advice.without_normalizers(
        config if is_config else with_settings(config, {"env": {"id": args.env}})
    )
    settings = config.env
    for note in notes:
        print(note)
    findings = _check_env(settings, args.steps, config.seed)
    if not any(finding.severity == "error" for finding in findings):
        findings += _check_training(config, is_config)
    for finding in findings:
        print(finding)
    errors = sum(finding.severity == "error" for finding in findings)
    counts = {"error": errors, "warning": len(findings) - errors}
    summary = ", ".join(f"{count} {word}{'s' * (count > 1)}" for word, count in counts.items() if count)
    print(f"{registry.env_name(str(settings.id))}: {summary or 'no problems found'}.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
