"""Holds one running copy of a Unity or Godot game: its process, its port and its timeout."""

import abc
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ppo_jax.envs.host.watchdog import TICK_SECONDS
from ppo_jax.errors import UsageError
from ppo_jax.utils import interrupts

LOOPBACK = "127.0.0.1"
MAX_MESSAGE_BYTES = 2**28
QUIT_SECONDS = 1.0

_LOG_BYTES, _LOG_LINES = 4096, 8

Message = TypeVar("Message")


class GameLost(Exception):
    """A copy has died, hangs or has ended its session. The message is a clause on how."""


def listen(port: int) -> socket.socket:
    """Returns a socket that listens on loopback. Port 0 is any free one."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise port_error(port, os.strerror(error.errno or 0)) from None


def port_error(port: int, cause: str) -> UsageError:
    return UsageError(
        f"Cannot listen for the game on port {port}: {cause}. Stop the other trainer that uses it, or set "
        "env.kwargs.port."
    )


def executable(build: Path) -> str:
    """Returns the program of a build, which on macOS is inside a folder."""
    inside = sorted(build.glob("Contents/MacOS/*")) if build.suffix == ".app" else []
    programs = [x for x in inside if os.access(x, os.X_OK) and x.suffix != ".dylib"]
    return str(min(programs or inside or [build], key=lambda x: x.name != build.stem).absolute())


class GameProcess:
    """A running build. It is out of the reach of Ctrl-C, so that the trainer ends it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True
            )
        except OSError as error:
            self._log.close()
            raise UsageError(
                f"{command[0]} cannot be run: {error.strerror}. Give the executable of a build for this "
                "system, with permission to execute it."
            ) from None

    def exit_status(self, wait_seconds: float = 0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(wait_seconds)
        return None

    def last_output(self) -> str:
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LOG_BYTES, 0))
        return "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:])

    def kill(self) -> None:
        """Ends the build, and whatever it has started."""
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._log.close()


class GameCopy(abc.ABC):
    """The link to one running copy of a game.

    Its methods raise `GameLost`, or `EnvApiError` for an invalid message.

    Attributes:
        index: Its place among the game's copies, which one that is started in its stead takes over.
        is_lost: It is asked nothing more.
        process: None for an editor, and until a build is launched.
    """

    port: int

    def __init__(self, index: int, timeout: float | None) -> None:
        self.index, self.is_lost = index, False
        self.process: GameProcess | None = None
        self._timeout, self._has_connected = timeout, False

    @abc.abstractmethod
    def disconnect(self) -> None:
        """Asks the game to quit, and stops listening. It may be called more than once."""

    def end(self) -> None:
        """Kills the game at once, and stops listening. It may be called more than once."""
        process, self.process, self.is_lost = self.process, None, True
        if process:
            process.kill()
        self.disconnect()

    def wait_for(self, poll: Callable[[], Message | None]) -> Message:
        """Returns the first result of `poll`, which may block for a tick. Play may be pressed at any time."""
        ticks = 0
        while (message := poll()) is None:
            ticks += 1
            interrupts.check()
            if self.process and self.process.exit_status() is not None:
                raise self.gone()
            if (
                self._timeout
                and ticks * TICK_SECONDS >= self._timeout
                and (self.process or self._has_connected)
            ):
                raise GameLost(
                    f"did not {'answer for' if self._has_connected else 'connect within'} {self._timeout:g} "
                    "s. If it is only slow or paused, raise env.timeout_seconds. Check that its scene has "
                    "an agent that asks for decisions in training mode"
                )
        self._has_connected = True
        return message

    def gone(self) -> GameLost:
        """Returns the error for a game that has ended the session."""
        if not self.process:
            return GameLost("left Play mode")
        status = self.process.exit_status(QUIT_SECONDS)
        if status is None:
            return GameLost("closed its connection")
        return GameLost(f"was ended by signal {-status}" if status < 0 else f"exited with status {status}")
