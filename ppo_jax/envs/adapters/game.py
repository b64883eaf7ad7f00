"""Holds what Unity and Godot games share: options, processes, timeouts and growing buffers."""

import abc
import contextlib
import dataclasses
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from ppo_jax.config.errors import validated
from ppo_jax.config.schema import EnvConfig
from ppo_jax.config.section import Flag, Integer, Number, Section
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.watchdog import TICK_SECONDS
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import MAX_AGENTS, BehaviorGroup, MultiAgentSpec
from ppo_jax.envs.simulators import EDITOR
from ppo_jax.envs.unity_package import PixelOrder
from ppo_jax.errors import TrainingError, UsageError, suggest
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info, warn

LOOPBACK = "127.0.0.1"
MAX_COPIES = 64
MAX_MESSAGE_BYTES = 2**28

_QUIT_SECONDS = 1.0
_LOG_BYTES, _LOG_LINES = 4096, 8


def _as_words(value: Any) -> Any:
    """Converts the numbers among a command's arguments to text."""
    return [str(x) if type(x) in (int, float) else x for x in value] if isinstance(value, list) else value


class GameOptions(Section):
    """The `env.kwargs` that both engines take."""

    port: Annotated[Integer, Field(ge=1, le=65535 - MAX_COPIES)] | None = None
    time_scale: Annotated[Number, Field(ge=1, le=100)] | None = None
    graphics: Flag | None = None
    arguments: Annotated[list[str], BeforeValidator(_as_words)] = []
    pixel_order: PixelOrder | None = None
    raw_images: Flag = False  # read them as 0.1.0 did, for the policies that learned from that


Options = TypeVar("Options", bound=GameOptions)
Message = TypeVar("Message")


def read_options(kind: type[Options], settings: EnvConfig, label: str) -> Options:
    """Returns a game's `env.kwargs`, checked."""
    for name in settings.kwargs.keys() - kind.model_fields.keys():
        raise UsageError(f"{label} has no env.kwargs.{name}. {suggest(name, kind.model_fields)}")
    return validated(kind, settings.kwargs, ("env", "kwargs"))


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
    """The link to one running copy of a game. Its methods raise `EnvApiError` if that fails.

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


class GameEnv(HostEnv):
    """An editor, or some copies of a build that take their turns side by side. The first reset launches it.

    Args:
        facts: The fields of `EnvInfo` that are particular to the engine.
    """

    def __init__(
        self, path: str, label: str, settings: EnvConfig, options: GameOptions, **facts: Any
    ) -> None:
        super().__init__()
        self._path, self._is_editor, self._timeout = path, path == EDITOR, settings.timeout_seconds
        self._copies: list[Any] = []
        self._num_copies = settings.num_envs or 1
        metadata = {
            "env_batched": True,
            "env_params": settings.params or None,
            "time_scale": facts["time_scale"],
            "raw_images": options.raw_images,
        }
        self.info = EnvInfo(label, {}, num_envs=self._num_copies, lockstep=False, metadata=metadata, **facts)
        engine = label.partition(":")[0]
        if self._is_editor and self._num_copies > 1:
            raise UsageError(f"An editor is one env. Leave out env.num_envs, or give a build: {engine}:PATH.")
        if self._is_editor and options.arguments:
            raise UsageError(
                "env.kwargs.arguments are for a build, and cannot reach an editor. Leave them out."
            )
        for joined in (word for word in options.arguments if re.match(r"-[\w-]+\s", word)):
            warn(f"The game gets {joined!r} as one argument. If it is several, put commas between them.")
        if self._num_copies > MAX_COPIES:
            raise UsageError(
                f"env.num_envs counts a game's processes, and {self._num_copies:,} is past the limit of "
                f"{MAX_COPIES}."
            )
        if not (self._is_editor or os.path.exists(path)):
            raise UsageError(
                f"There is no build at {path}. Give {engine}:PATH its executable, or use {engine}:editor."
            )

    @abc.abstractmethod
    def _launch(self, seed: int) -> None:
        """Starts the copies, or waits for the editor, and shakes hands."""

    @abc.abstractmethod
    def _send_reset(self) -> None:
        """Resets all copies, and reads their first reports."""

    def _reset(self, seed: int) -> None:
        if not self._copies:
            self._launch(seed)
        self._send_reset()

    def max_slots(self, behavior: str) -> int:
        return MAX_AGENTS * self._num_copies

    def expect(self, stored: Mapping[str, BehaviorSpec]) -> None:
        """Adds the behaviors of a checkpoint that have not appeared yet, and puts all in a fixed order."""
        slots = max(map(len, self.buffers.values()), default=1)
        for name, spec in stored.items():
            if name not in self.buffers:
                self._buffers_for(name, spec, slots)
        order = dict.fromkeys([*stored, *sorted(self.buffers)])
        self._set_behaviors({name: self.info.behaviors[name] for name in order})
        self.info = dataclasses.replace(self.info, agents_per_game=-(-slots // self._num_copies))

    def _add_metadata(self, **entries: object) -> None:
        self.info = dataclasses.replace(self.info, metadata={**self.info.metadata, **entries})

    def _warn_of_raw_images(self, consequence: str = "") -> None:
        warning = (
            "This run reads the game's images as ppo_jax 0.1.0 did, scrambled or dimmed, since its policy "
            f"has learned from those (env.kwargs.raw_images).{consequence} A new run sees the true images."
        )
        self.info = dataclasses.replace(self.info, warnings=[warning])

    def _set_behaviors(self, behaviors: Mapping[str, BehaviorGroup]) -> None:
        self.info = dataclasses.replace(self.info, behaviors=MultiAgentSpec(behaviors))

    def _buffers_for(self, behavior: str, spec: BehaviorSpec, slots: int) -> AgentBuffers:
        """Returns a behavior's buffers, with at least so many slots."""
        buffers = self.buffers.get(behavior)
        if buffers is not None and buffers.layout.spec is not spec and buffers.layout.spec == spec:
            buffers.layout.spec = spec  # a checkpoint's, until now; comparing spaces is slow
        if buffers is None or buffers.layout.spec is not spec:
            buffers = AgentBuffers(BufferLayout(spec, slots))
            self._set_behaviors({**self.info.behaviors, behavior: BehaviorGroup(spec, 1)})
        self.buffers[behavior] = buffers if len(buffers) >= slots else buffers.grown(slots)
        return self.buffers[behavior]

    def _clear_reports(self) -> None:
        for buffers in self.buffers.values():
            buffers.clear_outcome()
            buffers.decides[:] = False

    def _port(self, options: GameOptions, editor_port: int, index: int) -> int:
        return options.port + index if options.port else editor_port if self._is_editor else 0

    def _ask_for_play(self) -> None:
        if self._is_editor:
            info(f"Listening on port {self._copies[0].port}. Press Play in the editor.")

    def _ask(self, work: Callable[[Any], object]) -> None:
        """Calls `work` with each copy in turn, and turns a failure into one that names the game."""
        for index, copy in enumerate(self._copies):
            try:
                work(copy)
            except EnvApiError as error:
                who = self.info.label if self._num_copies == 1 else f"Copy {index + 1} of {self.info.label}"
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
