"""This module presents a Unity editor, or copies of a build, as a `BatchedEnv`."""

import heapq
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.schema import Config, EnvConfig
from ppo_jax.config.section import Count
from ppo_jax.envs.batched.base import Arrays, Decisions, Endings, Exchange, Statistic, concatenated
from ppo_jax.envs.batched.game import GameEnv, GameOptions, GameProcess, read_options
from ppo_jax.envs.batched.unity import messages, side_channels
from ppo_jax.envs.batched.unity.behavior import UnityBehavior
from ppo_jax.envs.batched.unity.link import UnityLink
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.multi_agent import MAX_AGENTS
from ppo_jax.errors import UsageError
from ppo_jax.version import __version__

EDITOR_PORT = 5004
_TIME_SCALE = 20.0
_CAPABILITIES = ("base", "joined_pngs", "channel_map", "hybrid_actions", "variable_length", "groups")


class UnityOptions(GameOptions):
    """UnityOptions are the `env.kwargs` of a Unity game."""

    num_areas: Count = 1  # for its Training Area Replicator


class _Slots:
    """_Slots number the agents of one behavior that are in an episode, using the lowest free numbers."""

    def __init__(self) -> None:
        self._by_agent: dict[tuple[int, int], int] = {}  # by a copy's port and an agent's id
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._by_agent)

    def take(self, agent: tuple[int, int]) -> int:
        if (slot := self._by_agent.get(agent)) is None:
            slot = self._by_agent[agent] = heapq.heappop(self._free) if self._free else len(self._by_agent)
        return slot

    def release(self, agent: tuple[int, int]) -> int | None:
        if (slot := self._by_agent.pop(agent, None)) is not None:
            heapq.heappush(self._free, slot)
        return slot


class _Request(NamedTuple):
    """A _Request is one list of a game's message, which is one team of a behavior."""

    key: str  # Name?team=N
    behavior: str
    rows: slice  # of its agents among the behavior's decisions


class UnityEnv(GameEnv):
    """A UnityEnv is `unity:editor` or `unity:PATH`. All teams of a behavior share its policy.

    Args:
        lessons: The params of each lesson of the curriculum.
    """

    has_teams = True

    def __init__(
        self, path: str, label: str, settings: EnvConfig, seed: int, lessons: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._options = options = read_options(UnityOptions, settings, label)
        super().__init__(path, label, settings, options)
        self.max_agents, self.time_scale = MAX_AGENTS * self.num_envs, options.time_scale or _TIME_SCALE
        self._parameters = side_channels.Parameters(settings.params, lessons, seed)
        self._statistics = side_channels.StatisticsReader()
        self._descriptions: dict[str, Any] = {}  # by key
        self._teams: dict[str, tuple[str, int]] = {}  # by key: the behavior and the team
        self._behaviors: dict[str, UnityBehavior] = {}
        self._slots: dict[str, _Slots] = {}
        self._requests: dict[UnityLink, list[_Request]] = {}
        self._lesson_changed = self._episode_ended = False  # since the last reply
        with self._closing_on_failure():
            for index in range(self.num_envs):
                link = UnityLink(self._port(options, EDITOR_PORT, index), settings.timeout_seconds)
                self._copies.append(link)
                link.process = None if self._is_editor else GameProcess(self._command(Path(path), link.port))
            self._ask_for_play()
            self._ask(lambda link: self._shake_hands(link, seed + self._copies.index(link)))

    def _command(self, build: Path, port: int) -> list[str]:
        if build.suffix == ".app":  # a folder, on macOS
            build = next(build.glob("Contents/MacOS/*"), build)
        headless = [] if self._options.graphics else ["-batchmode", "-nographics"]
        log = [] if "-logfile" in map(str.lower, self._options.arguments) else ["-logFile", "-"]
        return [
            str(build.absolute()),
            "--mlagents-port",
            str(port),
            *headless,
            *log,
            *self._options.arguments,
        ]

    def _shake_hands(self, link: UnityLink, seed: int) -> None:
        hello = link.receive().init
        if hello.protocol.partition(".")[0] != messages.PROTOCOL_VERSION.partition(".")[0]:
            raise EnvApiError(
                f"speaks version {hello.protocol or 'none'!s:.20} of the ML-Agents protocol, and ppo_jax "
                f"speaks {messages.PROTOCOL_VERSION}. Use a version of com.unity.ml-agents with the same "
                "major protocol"
            )
        self._declares_channels_first = hello.package.partition(".")[0] not in ("0", "1", "2")
        self._has_old_actions = not hello.capabilities.hybrid_actions
        init = {
            "seed": seed % 2**31,
            "protocol": messages.PROTOCOL_VERSION,
            "package": __version__,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "areas": self._options.num_areas,
        }
        link.send(messages.Envelope(input={"init": init}))
        link.receive()  # an empty call, which the first reset answers

    def defaults(self, config: Config) -> dict[str, Any]:
        return {"export": {"profile": "unity"}, "network": {"channels": "first"}}

    def set_lesson(self, lesson: int) -> None:
        self._lesson_changed |= self._parameters.select(lesson)

    def reset(self) -> Exchange:
        assert self.time_scale
        self._slots.clear()
        for link in self._copies:
            settings = side_channels.engine_settings(self.time_scale) + self._parameters.records(
                only_drawn=False
            )
            link.send(
                messages.Envelope(input={"step": {"command": messages.RESET, "side_channels": settings}})
            )
        return self._receive()

    def step(self, actions: Mapping[str, Arrays]) -> Exchange:
        for link, requests in self._requests.items():
            envelope = messages.Envelope()
            step = envelope.input.step
            step.SetInParent()
            for key, name, rows in requests:
                replies = step.behaviors.add(key=key).value.actions
                self._behaviors[name].write_actions(replies, actions[name], rows, self._has_old_actions)
            if self._lesson_changed or self._episode_ended:
                step.side_channels = self._parameters.records(only_drawn=not self._lesson_changed)
            link.send(envelope)
        return self._receive()

    def _receive(self) -> Exchange:
        self._lesson_changed = False
        endings: dict[str, list[Endings]] = {}
        decisions: dict[str, list[Decisions]] = {}
        statistics: list[Statistic] = []

        def read(link: UnityLink) -> None:
            output = link.receive()
            if not output.HasField("step"):
                raise EnvApiError(
                    "sent a message that holds no step. Check that no other game uses this port"
                )
            self._descriptions |= {description.name: description for description in output.init.behaviors}
            self._requests[link] = []
            for entry in output.step.behaviors:
                if agents := entry.value.agents[:]:
                    self._read_list(link, entry.key, agents, endings, decisions)
            if data := output.step.side_channels:
                statistics.extend(self._statistics.read(data))

        self._ask(read)
        self._episode_ended = bool(endings)
        return Exchange(
            {name: concatenated(parts) for name, parts in endings.items()},
            {name: concatenated(parts) for name, parts in decisions.items()},
            statistics,
        )

    def _read_list(
        self,
        link: UnityLink,
        key: str,
        agents: Sequence[Any],
        endings: dict[str, list[Endings]],
        decisions: dict[str, list[Decisions]],
    ) -> None:
        """Adds one team's agents to `endings` and `decisions`."""
        name, team = self._teams.get(key) or self._add_team(key, agents[0])
        behavior, slots, port = self._behaviors[name], self._slots.setdefault(name, _Slots()), link.port
        asking = [agent for agent in agents if not agent.done]
        if len(asking) < len(agents):
            released = [(slots.release((port, agent.id)), agent) for agent in agents if agent.done]
            # An agent has no slot if it has not decided since its last ending, and then nothing has ended.
            if ended := [agent for slot, agent in released if slot is not None]:
                numbers = np.array([slot for slot, _ in released if slot is not None])
                truncated = np.array([agent.truncated for agent in ended])
                part = Endings(numbers, behavior.observations(ended), behavior.rewards(ended), truncated)
                endings.setdefault(name, []).append(part)
        if not asking:
            return
        taken = [slots.take((port, agent.id)) for agent in asking]
        if len(set(taken)) < len(taken):
            raise EnvApiError(f"asked twice at once for the action of one agent of {name}")
        if len(slots) > self.max_agents:
            raise EnvApiError(f"has more than the limit of {MAX_AGENTS:,} agents of {name} in an episode")
        first = sum(len(part.slots) for part in decisions.setdefault(name, []))
        self._requests[link].append(_Request(key, name, slice(first, first + len(asking))))
        observed = behavior.observations(asking), behavior.masks(asking), behavior.rewards(asking)
        decisions[name].append(Decisions(np.array(taken), *observed, np.full(len(asking), team)))

    def _add_team(self, key: str, agent: Any) -> tuple[str, int]:
        team = key.partition("?team=")[2] or "0"
        if key not in self._descriptions or not team.removeprefix("-").isdecimal() or len(team) > 11:
            raise EnvApiError(f"sent agents of {key!r:.80}, a behavior that it has not described")
        behavior = UnityBehavior(self._descriptions[key], agent, self._declares_channels_first)
        name = behavior_name(behavior.name)
        known = self._behaviors.setdefault(name, behavior)
        if (known.name, known.spec) != (behavior.name, behavior.spec):
            raise EnvApiError(f"has two different behaviors that are both called {name}. Rename one")
        pngs = [sensor.name for sensor in behavior.sensors if sensor.is_png]
        if pngs and self._options.graphics is None and not self._is_editor:
            raise UsageError(
                f"The sensor {pngs[0]} of {name} sends images, and a build's cameras see nothing without "
                "graphics. Set env.kwargs.graphics=true, or =false if it is a grid sensor, which needs "
                "none."
            )
        self.specs[name], self._teams[key] = behavior.spec, (name, int(team))
        return self._teams[key]
