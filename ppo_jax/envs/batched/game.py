"""This module holds what Unity and Godot games share: options, processes and timeouts."""

import abc
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from ppo_jax.config.errors import to_setting_error
from ppo_jax.config.schema import EnvConfig
from ppo_jax.config.section import Flag, Integer, Number, Section
from ppo_jax.envs.batched.base import BatchedEnv
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.watchdog import TICK_SECONDS
from ppo_jax.errors import TrainingError, UsageError, suggest
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info

EDITOR = "editor"
LOOPBACK = "127.0.0.1"
MAX_COPIES = 64
MAX_MESSAGE_BYTES = 2**28

_QUIT_SECONDS = 1.0
_LOG_BYTES, _LOG_LINES = 4096, 8


def _as_words(value: Any) -> Any:
    """Converts the numbers among a command's arguments to text."""
    return [str(x) if type(x) in (int, float) else x for x in value] if isinstance(value, list) else value


class GameOptions(Section):
    """GameOptions are the `env.kwargs` that both engines take."""

    port: Annotated[Integer, Field(ge=1, le=65535 - MAX_COPIES)] | None = None
    time_scale: Annotated[Number, Field(ge=1, le=100)] | None = None
    graphics: Flag | None = None
    arguments: Annotated[list[str], BeforeValidator(_as_words)] = []


Options = TypeVar("Options", bound=GameOptions)
Message = TypeVar("Message")


def read_options(kind: type[Options], settings: EnvConfig, label: str) -> Options:
    """Returns a game's `env.kwargs`, checked."""
    for name in settings.kwargs.keys() - kind.model_fields.keys():
        raise UsageError(f"{label} has no env.kwargs.{name}. {suggest(name, kind.model_fields)}")
    try:
        return kind.model_validate(settings.kwargs)
    except ValidationError as error:
        raise to_setting_error(error, kind, ("env", "kwargs")) from None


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


class GameProcess:
    """A GameProcess is a running build. It is out of the reach of Ctrl-C, so that the trainer ends it."""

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
    """A GameCopy is the link to one running copy of a game. Its methods raise `EnvApiError` if that fails.

    Attributes:
        process: None for an editor, and until a build is launched.
    """

    port: int

    def __init__(self, timeout: float | None) -> None:
        self.process: GameProcess | None = None
        self._timeout, self._has_connected = timeout, False

    @abc.abstractmethod
    def disconnect(self) -> None:
        """Asks the game to quit, and stops listening."""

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
                raise EnvApiError(
                    f"did not {'answer for' if self._has_connected else 'connect within'} {self._timeout:g} "
                    "s. If it is only slow or paused, raise env.timeout_seconds. Check that its scene has "
                    "an agent that asks for decisions in training mode"
                )
        self._has_connected = True
        return message

    def gone(self) -> EnvApiError:
        """Returns the error for a game that has ended the session."""
        if not self.process:
            return EnvApiError("left Play mode")
        status = self.process.exit_status(_QUIT_SECONDS)
        if status is None:
            return EnvApiError("closed its connection")
        return EnvApiError(f"was ended by signal {-status}" if status < 0 else f"exited with status {status}")


class GameEnv(BatchedEnv):
    """A GameEnv is an editor, or some copies of a build that take their turns side by side."""

    is_game = True

    def __init__(self, path: str, label: str, settings: EnvConfig, options: GameOptions) -> None:
        self._label, self._is_editor, self.specs = label, path == EDITOR, {}
        self._copies: list[Any] = []
        self.num_envs = settings.num_envs or 1
        engine = label.partition(":")[0]
        if self._is_editor and self.num_envs > 1:
            raise UsageError(f"An editor is one env. Leave out env.num_envs, or give a build: {engine}:PATH.")
        if self._is_editor and options.arguments:
            raise UsageError(
                "env.kwargs.arguments are for a build, and cannot reach an editor. Leave them out."
            )
        if self.num_envs > MAX_COPIES:
            raise UsageError(
                f"env.num_envs counts a game's processes, and {self.num_envs:,} is past the limit of "
                f"{MAX_COPIES}."
            )
        if not (self._is_editor or os.path.exists(path)):
            raise UsageError(
                f"There is no build at {path}. Give {engine}:PATH its executable, or use {engine}:editor."
            )

    def _port(self, options: GameOptions, editor_port: int, index: int) -> int:
        return options.port + index if options.port else editor_port if self._is_editor else 0

    def _ask_for_play(self) -> None:
        if self._is_editor:
            info(f"Listening on port {self._copies[0].port}. Press Play in the editor.")

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _ask(self, work: Callable[[Any], object]) -> None:
        """Calls `work` with each copy in turn, and turns a failure into one that names the game."""
        for index, copy in enumerate(self._copies):
            try:
                work(copy)
            except EnvApiError as error:
                who = self._label if self.num_envs == 1 else f"Copy {index + 1} of {self._label}"
                output = copy.process and copy.process.last_output()
                raise TrainingError(
                    f"{who} {error}." + (f" Its last output:\n\n{output}\n" if output else "")
                ) from None

    def close(self) -> None:
        copies, self._copies = self._copies, []
        with contextlib.ExitStack() as killing:
            processes = [copy.process for copy in copies if copy.process]
            for process in processes:
                killing.callback(process.kill)
            for copy in copies:
                copy.disconnect()
            for process in processes:
                process.exit_status(_QUIT_SECONDS)
