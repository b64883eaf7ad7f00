"""`ppo-jax import-model` turns a model of Stable-Baselines3 or rsl_rl into a run at step 0."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.cli import common
from ppo_jax.errors import UsageError


def _file(text: str) -> Path:
    return Path(text).expanduser()


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(
        "import-model",
        "Turn a PPO model of Stable-Baselines3 or rsl_rl into a run at step 0, to evaluate, export or train "
        "on.",
        epilog="No code in the files is run.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", type=_file, help="a .zip of Stable-Baselines3, or a .pt of rsl_rl")
    add("overrides", nargs="*", default=[], metavar="key.path=value", help="settings in place of the model's")
    add(
        "--env",
        metavar="ID",
        required=True,
        help="the env that it was trained in, or a config file that has it",
    )
    add("-o", "--output", metavar="RUN", type=_file, required=True, help="the new run's directory")
    add("--normalizer", metavar="FILE", type=_file, help="Stable-Baselines3: the file from VecNormalize.save")
    add(
        "--agent-config",
        metavar="FILE",
        type=_file,
        help="rsl_rl: its settings; default: params/agent.yaml beside MODEL",
    )
    for role in ("actor", "critic"):
        add(
            f"--{role}-obs",
            metavar="KEY,KEY",
            type=_keys,
            help=f"rsl_rl: the keys of a Dict that the {role} reads",
        )
    add("--new-critic", action="store_true", help="import the actor alone, and start a new critic")
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)

    from ppo_jax.config.load import load_config, validate_config
    from ppo_jax.config.values import merged
    from ppo_jax.envs.ids import refuse_unknown_name

    if stray := [word for word in args.overrides if "=" not in word]:
        raise UsageError(
            f"{stray[0]} is not a setting. Write key.path=value, or give a config file as --env."
        )
    overrides = load_config(None, args.overrides).model_dump(exclude_unset=True)
    is_file = args.env.lower().endswith((".yaml", ".yml"))
    env = load_config(args.env).env.model_dump(exclude_unset=True) if is_file else {"id": args.env}
    config = validate_config(merged({"env": env}, overrides))
    refuse_unknown_name(config.env.id)

    from ppo_jax.importers.models.options import Options
    from ppo_jax.importers.models.run import import_model
    from ppo_jax.utils.console import info

    flags = args.normalizer, args.agent_config, args.actor_obs, args.critic_obs, args.new_critic
    for note in import_model(args.model, Options(config, *flags), args.output):
        info(f"note: {note}")
    run = shlex.quote(str(args.output))
    info(
        f"Imported {args.model} as {args.output}, a run at step 0.\n"
        f"  check its score   ppo-jax evaluate {run}\n"
        f"  train on          ppo-jax train --run-dir {run}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(common.as_process(main))
