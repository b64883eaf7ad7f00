"""Starts the viewer for `train --watch`, as a process that does not end with the trainer."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from ppo_jax.config.schema import Config
from ppo_jax.envs.simulators import exists_once
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.utils.console import info, warn

_EXIT_SECONDS = 5.0


class Launcher(Callback):
    """Starts the viewer when training starts, or at once for a run that was already finished."""

    def __init__(self) -> None:
        self._viewer: subprocess.Popen[str] | None = None
        self._has_second_env = True

    def on_start(self, run_dir: Path, config: Config, step: int) -> None:
        if exists_once(config.env):
            self._has_second_env = False
            warn(
                "The viewer needs a second copy of the env, and this one exists only once. Watch the env "
                "itself."
            )
        else:
            self._launch(run_dir)

    def on_end(self, result: Result) -> None:
        if self._viewer is None and self._has_second_env and result.status == "finished":
            self._launch(result.run_dir)

    def _launch(self, run_dir: Path) -> None:
        arguments = ["-m", "ppo_jax.watch", str(run_dir.resolve()), "--trainer"]
        port = _end_earlier_viewer(arguments)
        self._viewer = viewer = subprocess.Popen(
            [sys.executable, *arguments, str(os.getpid()), *(["--port", str(port)] if port else [])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        assert viewer.stdout
        with viewer.stdout as lines:
            output = lines.read().strip()  # the viewer closes the pipe once it has printed its address
        if (last_line := output.rpartition("\n")[2]).startswith("Watch at"):
            info(last_line)
        else:
            warn(f"The viewer did not start, and training goes on. {output}")


def _end_earlier_viewer(arguments: list[str]) -> int | None:
    """Ends the viewer that an earlier start of this run launched, and returns its port, for open pages.

    It is not kept, since it would go on playing the env's code as that was then.
    """
    port = None
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [])[1 : len(arguments) + 1] != arguments:
            continue
        with contextlib.suppress(psutil.Error):
            # The page's socket is its first. A game may listen on others.
            listening = sorted(x for x in process.net_connections() if x.status == psutil.CONN_LISTEN)
            process.terminate()
            if psutil.wait_procs([process], _EXIT_SECONDS)[1]:
                process.kill()
                process.wait(_EXIT_SECONDS)
            port = listening[0].laddr.port if listening else port
    return port
