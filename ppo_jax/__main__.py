"""The `ppo-jax` command, which runs the subcommand that its first argument names."""

import importlib
import sys
from collections.abc import Sequence

from ppo_jax.cli import common
from ppo_jax.cli.pipes import ignoring_closed_pipes
from ppo_jax.errors import suggest
from ppo_jax.version import __version__

# Each command has a module with a `main`, and a line of help.
_COMMANDS = {
    "train": ("train", "train with PPO; rerun the command to continue"),
    "sweep": ("sweep", "train many settings at once, and rank them"),
    "record": ("record", "save demonstrations from a model, a function or the keyboard"),
    "evaluate": ("evaluate", "score a run or an ONNX model"),
    "export": ("export.__main__", "make a checkpoint's ONNX model, C header or GDScript"),
    "watch": ("watch.__main__", "play the newest model in a browser, while it trains"),
    "diagnose": ("diagnose.__main__", "say why a model acts differently elsewhere"),
    "status": ("status", "show a run's progress and checkpoints"),
    "plot": ("plot", "draw learning curves"),
    "check": ("check", "find the usual mistakes in a custom env"),
    "replay": ("replay", "bring a run's fault of the env about again"),
    "bench": ("bench", "find the best number of envs for a config"),
    "import-config": ("import_config", "convert an RL Zoo PPO entry to a config"),
    "import-model": ("import_model", "turn a model of Stable-Baselines3 or rsl_rl into a run"),
}
_TRAINING_COMMANDS = ("train", "sweep", "bench", "import-model")


@ignoring_closed_pipes()
def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        listed = "\n".join(f"  {command:<15}{summary}" for command, (_, summary) in _COMMANDS.items())
        print(f"usage: ppo-jax COMMAND ...\n\n{listed}\n\nEach takes --help. --version prints the version.")
        return 0
    if name == "--version":
        print(f"ppo-jax {__version__}")
        return 0
    if name not in _COMMANDS:
        print(f"error: there is no command {name}. {suggest(name, _COMMANDS)}", file=sys.stderr)
        return 2
    command = importlib.import_module(f"ppo_jax.{_COMMANDS[name][0]}").main
    if name in _TRAINING_COMMANDS and argv is None:  # a caller that passes argv keeps control of its process
        return common.as_process(lambda: command(rest))
    return command(rest)


if __name__ == "__main__":
    sys.exit(main())
