"""Holds what Unity and Godot games share: options, growing buffers, and starting a lost copy again."""

import abc
import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from ppo_jax.config.errors import validated
from ppo_jax.config.schema import EnvConfig
from ppo_jax.config.section import Flag, Integer, Number, Section
from ppo_jax.envs.adapters.game_copy import QUIT_SECONDS, GameCopy, GameLost, GameProcess
from ppo_jax.envs.adapters.game_slots import GameSlots
from ppo_jax.envs.faults import EnvFailed, Fault, joined
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.envs.host.checks import EnvApiError, EnvError
from ppo_jax.envs.identity.contents import build_files
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import MAX_AGENTS, MultiAgentSpec, Roster
from ppo_jax.envs.simulators import EDITOR
from ppo_jax.envs.unity_package import PixelOrder
from ppo_jax.errors import TrainingError, UsageError, suggest
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils.console import info, warn

MAX_COPIES = 64
MAX_GROUP_ROOM = 16  # each decision is stored with the observations of so many members
FIRST_STEPS = 16  # a game that is lost within them fails from the start, and is not started again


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
Link = TypeVar("Link", bound=GameCopy)


def read_options(kind: type[Options], settings: EnvConfig, label: str) -> Options:
    """Returns a game's `env.kwargs`, checked."""
    for name in settings.kwargs.keys() - kind.model_fields.keys():
        raise UsageError(f"{label} has no env.kwargs.{name}. {suggest(name, kind.model_fields)}")
    return validated(kind, settings.kwargs, ("env", "kwargs"))


class _CopyLost(EnvError):
    """The fault of the copy in `row`. Its message is whole sentences, which name the copy."""


class GameEnv(HostEnv, Generic[Link]):
    """An editor, or some copies of a build that take their turns side by side. The first reset launches it.

    A build's copy that is lost is started again, while the others wait. An editor cannot be.

    Args:
        facts: The fields of `EnvInfo` that are particular to the engine.
    """

    def __init__(
        self, path: str, label: str, settings: EnvConfig, options: GameOptions, **facts: Any
    ) -> None:
        super().__init__()
        self._path, self._is_editor, self._timeout = path, path == EDITOR, settings.timeout_seconds
        self._copies: list[Link] = []
        self._slots = collections.defaultdict[str, GameSlots](GameSlots)  # by behavior
        self._steps = 0
        self._launched_build: dict[Path, tuple[int, int]] = {}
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
        for words in (word for word in options.arguments if re.match(r"-[\w-]+\s", word)):
            warn(f"The game gets {words!r} as one argument. If it is several, put commas between them.")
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
    def _listen(self, index: int) -> Link:
        """Returns the link that a copy is to connect to."""

    @abc.abstractmethod
    def _command(self, link: Link, seed: int) -> list[str]:
        """Returns what starts a copy of a build."""

    @abc.abstractmethod
    def _shake_hands(self, link: Link, seed: int) -> None:
        """Waits for a copy that has just started, and makes it ready for a reset."""

    @abc.abstractmethod
    def _send_reset(self, links: Sequence[Link]) -> None:
        """Resets some copies, and reads their first reports."""

    @abc.abstractmethod
    def _exchange(self) -> None:
        """Sends all copies their actions, and reads their reports."""

    def _launch(self, seed: int) -> None:
        """Starts all copies, or waits for the editor."""
        self._launched_build = self._build_stamps()
        for index in range(self._num_copies):
            self._copies.append(self._listen(index))
        if self._is_editor:
            info(f"Listening on port {self._copies[0].port}. Press Play in the editor.")
        self._start(self._copies, seed)

    def _start(self, links: Sequence[Link], seed: int) -> None:
        seeds = {link: (seed + link.index) % 2**31 for link in links}
        for link in () if self._is_editor else links:
            link.process = GameProcess(self._command(link, seeds[link]))
        self._ask(links, lambda link: self._shake_hands(link, seeds[link]))

    def _reset(self, seed: int) -> None:
        if not self._copies:
            self._launch(seed)
        self._clear_reports()
        self._send_reset(self._copies)

    def _step(self) -> None:
        self._steps += 1
        self._clear_reports()
        self._exchange()

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        if lost := [failure.row for failure in failures if isinstance(failure, _CopyLost)]:
            if self._build_stamps() != self._launched_build:
                cause = next(str(x) for x in failures if isinstance(x, _CopyLost))
                changed = "It is not started again, since its files have changed. Rerun the command."
                raise TrainingError(joined(cause, changed))
            try:
                self._replace(lost)
            except UsageError as error:  # training is under way, and is to be saved
                raise TrainingError(f"{self.info.label} could not be started again. {error}") from None
        super()._start_again([x for x in failures if not isinstance(x, _CopyLost)], is_retry)

    def _replace(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._copies[index].end()
            self._release_copy(index)
            self._copies[index] = self._listen(index)
        links = [self._copies[index] for index in indices]
        self._start(links, self._new_seed())
        self._send_reset(links)

    def _release_copy(self, index: int) -> None:
        """Frees the slots of a copy's agents, which thereby leave their groups."""
        for name, slots in self._slots.items():
            if len(held := slots.of_copy(index)):
                self.buffers[name].group[held] = 0
            slots.release_copy(index)

    def _build_stamps(self) -> dict[Path, tuple[int, int]]:
        """Returns the size and time of each file of the build. A run must not go on in another game."""
        stamps = {}
        for path in () if self._is_editor else build_files(Path(self._path)):
            with contextlib.suppress(OSError):
                stamps[path] = (status := path.stat()).st_size, status.st_mtime_ns
        return stamps

    def max_slots(self, behavior: str) -> int:
        return MAX_AGENTS * self._num_copies

    def expect(self, stored: Mapping[str, BehaviorSpec], group_room: Mapping[str, int]) -> None:
        """Adds the behaviors and groups of a checkpoint that have not appeared yet, in a fixed order."""
        slots = max(map(len, self.buffers.values()), default=1)
        for name, spec in stored.items():
            if name not in self.buffers:
                self._buffers_for(name, spec, slots)
        for name, room in group_room.items():
            self._make_room(name, room)
        order = dict.fromkeys([*stored, *sorted(self.buffers)])
        self._set_behaviors({name: self.info.behaviors[name] for name in order})
        self.info = dataclasses.replace(self.info, agents_per_game=-(-slots // self._num_copies))

    def _write_groups(self, behavior: str, copy: int, slots: np.ndarray, groups: Sequence[int]) -> None:
        """Notes the groups of some agents of one copy, whose ids are that copy's own. 0 is none."""
        held, ids = self.buffers[behavior].group, np.array(groups, np.int64)
        unique = np.where(ids != 0, ids * MAX_COPIES + copy, 0)
        if (held[slots] != unique).any():
            held[slots] = unique
            if held.any():
                self._make_room(behavior, np.unique(held[held != 0], return_counts=True)[1].max())

    def _make_room(self, behavior: str, members: int) -> None:
        """Room grows in powers of two, since each growth compiles the program again."""
        roster, room = self.info.behaviors[behavior], min(1 << int(members - 1).bit_length(), MAX_GROUP_ROOM)
        if not roster.has_groups or room > roster.group_room:
            larger = dataclasses.replace(roster, has_groups=True, group_room=room)
            self._set_behaviors({**self.info.behaviors, behavior: larger})

    def _add_metadata(self, **entries: object) -> None:
        self.info = dataclasses.replace(self.info, metadata={**self.info.metadata, **entries})

    def _warn_of_raw_images(self, consequence: str = "") -> None:
        warning = (
            "This run reads the game's images as ppo_jax 0.1.0 did, scrambled or dimmed, since its policy "
            f"has learned from those (env.kwargs.raw_images).{consequence} A new run sees the true images."
        )
        self.info = dataclasses.replace(self.info, warnings=[warning])

    def _set_behaviors(self, behaviors: Mapping[str, Roster]) -> None:
        self.info = dataclasses.replace(self.info, behaviors=MultiAgentSpec(behaviors))

    def _buffers_for(self, behavior: str, spec: BehaviorSpec, slots: int) -> AgentBuffers:
        """Returns a behavior's buffers, with at least so many slots."""
        buffers = self.buffers.get(behavior)
        if buffers is not None and buffers.layout.spec is not spec and buffers.layout.spec == spec:
            buffers.layout.spec = spec  # a checkpoint's, until now; comparing spaces is slow
        if buffers is None or buffers.layout.spec is not spec:
            buffers = AgentBuffers(BufferLayout(spec, slots))
            self._set_behaviors({**self.info.behaviors, behavior: Roster(spec, 1)})
        self.buffers[behavior] = buffers if len(buffers) >= slots else buffers.grown(slots)
        return self.buffers[behavior]

    def _clear_reports(self) -> None:
        for buffers in self.buffers.values():
            buffers.clear_outcome()
            buffers.decides[:] = False

    def _port(self, options: GameOptions, editor_port: int, index: int) -> int:
        return options.port + index if options.port else editor_port if self._is_editor else 0

    def _ask(self, links: Sequence[Link], work: Callable[[Link], object]) -> None:
        """Calls `work` with each copy in turn, but for those that are lost."""
        for link in (link for link in links if not link.is_lost):
            try:
                work(link)
            except EnvApiError as error:
                raise TrainingError(self._cause(link, error)) from None
            except GameLost as error:
                self._lose(link, self._cause(link, error))

    def _cause(self, link: Link, clause: Exception) -> str:
        who = self.info.label if self._num_copies == 1 else f"Copy {link.index + 1} of {self.info.label}"
        output = link.process and link.process.last_output()
        return f"{who} {clause}." + (f" Its last output:\n\n{output}\n" if output else "")

    def _lose(self, link: Link, cause: str) -> None:
        """Makes a fault of a copy's running episodes, or raises if it is not to be started again."""
        failure = _CopyLost(link.index, cause)
        if self.faults and self._is_editor:
            way_out = "Only you can start an editor again: rerun the command, and then press Play."
            raise EnvFailed(joined(cause, way_out), Fault(cause, self._replay_of(failure)))
        if not self.faults or self._steps < FIRST_STEPS:
            raise TrainingError(cause)
        link.is_lost = True
        failure.slots = {name: self._slots[name].of_copy(link.index) for name in self.buffers}
        for name, slots in failure.slots.items():
            self.buffers[name].decides[slots] = False
        self._failures.append(failure)

    def _describe_failure(self, failure: EnvError) -> str:
        return str(failure) if isinstance(failure, _CopyLost) else super()._describe_failure(failure)

    def close(self) -> None:
        copies, self._copies = self._copies, []
        with contextlib.ExitStack() as killing:
            processes = [copy.process for copy in copies if copy.process]
            for process in processes:
                killing.callback(process.kill)
            for copy in copies:
                copy.disconnect()
            for process in processes:
                process.exit_status(QUIT_SECONDS)
