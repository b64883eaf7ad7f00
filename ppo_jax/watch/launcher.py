"""`train --watch`: starts the viewer as a process that does not end with the trainer."""

import os
import subprocess
import sys
from pathlib import Path

from ppo_jax.config.schema import Config
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.utils.console import info, warn


class Launcher(Callback):
    def __init__(self) -> None:
        self._viewer: subprocess.Popen[str] | None = None

    def on_start(self, run_dir: Path, config: Config, step: int) -> None:
        self._launch(run_dir)

    def on_end(self, result: Result) -> None:
        if self._viewer is None and result.status == "finished":
            self._launch(result.run_dir)

    def _launch(self, run_dir: Path) -> None:
        words = ["-m", "ppo_jax.watch", str(run_dir.absolute()), "--trainer", str(os.getpid())]
        self._viewer = viewer = subprocess.Popen(
            [sys.executable, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        assert viewer.stdout
        with viewer.stdout as lines:
            said = lines.read().strip()  # until it lets go of the pipe
        if said.rpartition("\n")[2].startswith("Watch at"):
            info(said.rpartition("\n")[2])
        else:
            warn(f"The viewer did not start, and training goes on. {said}")
