"""`ppo-jax`: every command under one name."""

import importlib
import sys
from collections.abc import Sequence

from ppo_jax.cli import common
from ppo_jax.errors import suggest
from ppo_jax.version import __version__

_COMMANDS = {
    "train": ("train", "train with PPO; rerun the command to continue"),
    "sweep": ("sweep", "train many settings at once, and rank them"),
    "record": ("record", "save demonstrations from a model, a function or the keyboard"),
    "evaluate": ("evaluate", "score a run or an ONNX model"),
    "export": ("export.__main__", "make a checkpoint's ONNX model"),
    "watch": ("watch.__main__", "play the newest model in a browser, while it trains"),
    "diagnose": ("diagnose.__main__", "say why a model acts differently elsewhere"),
    "status": ("status", "show a run's progress and checkpoints"),
    "plot": ("plot", "draw learning curves"),
    "check": ("check", "find the usual mistakes in a custom env"),
    "bench": ("bench", "find the best number of envs for a config"),
    "import-config": ("import_config", "convert an RL Zoo PPO entry to a config"),
}
_TRAINING = ("train", "sweep", "bench")


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        listed = "\n".join(f"  {command:<15}{about}" for command, (_, about) in _COMMANDS.items())
        print(f"usage: ppo-jax COMMAND ...\n\n{listed}\n\nEach takes --help. --version prints the version.")
        return 0
    if name == "--version":
        print(f"ppo-jax {__version__}")
        return 0
    if name not in _COMMANDS:
        print(f"error: there is no command {name}. {suggest(name, _COMMANDS)}", file=sys.stderr)
        return 2
    command = importlib.import_module(f"ppo_jax.{_COMMANDS[name][0]}").main
    return common.as_process(lambda: command(rest)) if name in _TRAINING and argv is None else command(rest)


if __name__ == "__main__":
    sys.exit(main())
