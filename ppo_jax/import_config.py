"""`ppo-jax import-config` converts another trainer's PPO settings to a config, and lists what differs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_jax.cli import common
from ppo_jax.config.values import SettingError, shorten
from ppo_jax.errors import UsageError, suggest
from ppo_jax.importers.imported import Imported


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ppo-jax import-config",
        description="Turns a config of Unity ML-Agents, an entry of an RL Zoo PPO hyperparameter file, or "
        "MuJoCo Playground's PPO settings for a task, into a config, and lists what differs.",
        epilog="Nothing in FILE is run.",
    )
    parser.add_argument("file", metavar="FILE", help="a YAML file of ML-Agents or RL Zoo; or playground:TASK")
    parser.add_argument("entry", metavar="ENTRY", nargs="?", help="RL Zoo's entry, such as LunarLander-v3")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="a new file to write (default: standard output)"
    )
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from ppo_jax.config.yaml import write_yaml

    if args.file.startswith("playground:"):
        origin, (settings, notes) = "Playground's PPO settings", _convert_playground(args.file, args.entry)
    else:
        origin, (settings, notes) = _convert_file(Path(args.file), args.entry)
    comments = [f"Converted from {origin}." + " What differs:" * bool(notes), *(f"- {n}" for n in notes)]
    text = "".join(f"# {line}\n" for line in comments) + write_yaml(settings)
    if args.output is None:
        sys.stdout.write(text)
    else:
        _write(args.output, text)
        print(f"Wrote {args.output}.")
    if args.output or not sys.stdout.isatty():  # else the comments are on the screen already
        for note in notes:
            print(f"note: {note}", file=sys.stderr)
    return 0


def _convert_playground(env_id: str, entry: str | None) -> Imported:
    """Returns the settings for a task of the installed Playground, and notes on what differs."""
    from ppo_jax.envs import suites
    from ppo_jax.importers import playground

    if entry is not None:
        raise UsageError(f"{env_id} has no entries. Leave out {entry}.")
    task = env_id.removeprefix("playground:")
    return playground.convert(task, *suites.adapter_for("playground", task).ppo_settings(task))


def _convert_file(path: Path, entry: str | None) -> tuple[str, Imported]:
    """Returns what kind of file it is, and its conversion."""
    from ppo_jax.config.foreign import is_ml_agents
    from ppo_jax.config.load import locate, read_yaml_file
    from ppo_jax.utils.foreign_files import refuse_foreign_model

    if path.suffix == ".py":
        raise UsageError(f"{path} is Python, which this command never runs. Write the entry as YAML.")
    refuse_foreign_model(path, path)
    written, lines = read_yaml_file(path)
    try:
        if is_ml_agents(written):
            return "a config of ML-Agents", _convert_ml_agents(path, written, entry)
        return "an RL Zoo entry", _convert_rl_zoo(path, written, entry)
    except SettingError as error:
        key = error.key if entry is None else (entry, *error.key)
        raise UsageError(f"{locate(key, path, lines)}: {error}") from None


def _convert_ml_agents(path: Path, written: dict[str, Any], entry: str | None) -> Imported:
    from ppo_jax.config.foreign import is_older_ml_agents
    from ppo_jax.importers.ml_agents.convert import convert

    if entry is not None:
        raise UsageError(f"A config of ML-Agents is converted whole. Leave out {entry}.")
    if is_older_ml_agents(written):
        raise UsageError(
            f"{path} is in the format of ML-Agents before Release 3. Upgrade it first, with ML-Agents' "
            "mlagents.trainers.upgrade_config."
        )
    return convert(written)


def _convert_rl_zoo(path: Path, entries: dict[str, Any], name: str | None) -> Imported:
    """Returns the settings for the entry `name` of a file, and notes on what differs."""
    from ppo_jax.config.foreign import rl_zoo_entries

    names = list(rl_zoo_entries(entries))
    if not {"n_timesteps", "policy", "total_steps"}.isdisjoint(entries) or not names:
        raise UsageError(
            f"{path} has no RL Zoo entries. Each is an env's id, with its settings indented below it."
        )
    if name is None:
        raise UsageError(f"Name the entry of {path} to convert. {suggest('', map(shorten, names))}")
    if name not in names:
        shared = [key for key in ("default", "atari") if key in names]
        hint = f" For an env with no entry of its own, use {' or '.join(shared)}." * bool(shared)
        raise UsageError(f"{path} has no entry {shorten(name)}. {suggest(name, map(shorten, names))}{hint}")

    from ppo_jax.importers.rl_zoo.convert import convert

    return convert(name, entries[name])


def _write(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already. Remove it, or give -o another name.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


if __name__ == "__main__":
    sys.exit(main())
