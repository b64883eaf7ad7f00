"""Presents a Unity editor, or copies of a build, as a `HostEnv`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import unity_package
from ppo_jax.envs.adapters.game import GameEnv, read_options
from ppo_jax.envs.adapters.game_copy import GameLost, executable
from ppo_jax.envs.adapters.unity import messages, side_channels
from ppo_jax.envs.adapters.unity.behavior import UnityBehavior
from ppo_jax.envs.adapters.unity.link import UnityLink
from ppo_jax.envs.adapters.unity.options import MAX_EDITOR_TIME_SCALE, ImageFormat, UnityOptions
from ppo_jax.envs.faults import joined
from ppo_jax.envs.host.checks import EnvApiError, EnvError
from ppo_jax.envs.multi_agent import MAX_AGENTS
from ppo_jax.errors import UsageError
from ppo_jax.version import __version__

EDITOR_PORT = 5004
_TIME_SCALE = 20.0
_CAPABILITIES = ("base", "joined_pngs", "channel_map", "hybrid_actions", "variable_length", "groups")


class _Request(NamedTuple):
    """One list of a game's message, which is one team of a behavior."""

    key: str  # Name?team=N
    behavior: str
    slots: np.ndarray  # of its agents that ask for an action


class UnityEnv(GameEnv[UnityLink]):
    """`unity:editor` or `unity:PATH`. All teams of a behavior share its policy.

    Args:
        lessons: The params of each lesson of the curriculum.
    """

    def __init__(
        self, path: str, label: str, settings: EnvConfig, lessons: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._options = options = read_options(UnityOptions, settings, label)
        defaults = {"export": {"profile": "unity"}, "network": {"channels": "first"}}
        time_scale = options.time_scale or _TIME_SCALE
        super().__init__(
            path, label, settings, options, time_scale=time_scale, has_teams=True, defaults=defaults
        )
        if self._is_editor and time_scale > MAX_EDITOR_TIME_SCALE:
            raise UsageError(
                f"env.kwargs.time_scale is {time_scale:g}, and the editor allows {MAX_EDITOR_TIME_SCALE}. "
                "Lower it, or give a build: unity:PATH."
            )
        self._parameters = side_channels.Parameters(settings.params, lessons)
        self._statistics = side_channels.StatisticsReader()
        self._descriptions: dict[str, Any] = {}  # by key
        self._teams: dict[str, tuple[str, int]] = {}  # by key: the behavior and the team
        self._behaviors: dict[str, UnityBehavior] = {}
        self._requests: dict[int, list[_Request]] = {}  # by copy
        self._lesson_changed = self._episode_ended = False  # since the last reply

    def _launch(self, seed: int) -> None:
        self._parameters.seed(seed)
        super()._launch(seed)

    def _listen(self, index: int) -> UnityLink:
        return UnityLink(index, self._port(self._options, EDITOR_PORT, index), self._timeout)

    def _command(self, link: UnityLink, seed: int) -> list[str]:
        headless = [] if self._options.graphics else ["-batchmode", "-nographics"]
        log = [] if "-logfile" in map(str.lower, self._options.arguments) else ["-logFile", "-"]
        return [
            executable(Path(self._path)),
            "--mlagents-port",
            str(link.port),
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
        self._images = ImageFormat.of_game(self._options, hello.package)
        self._add_metadata(unity_package=hello.package if unity_package.version(hello.package) else None)
        self._has_old_actions = not hello.capabilities.hybrid_actions
        init = {
            "seed": seed,
            "protocol": messages.PROTOCOL_VERSION,
            "package": __version__,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "areas": self._options.num_areas,
        }
        link.send(messages.Envelope(input={"init": init}))
        link.receive()  # an empty call, which the first reset answers

    def set_lesson(self, lesson: int) -> None:
        self._lesson_changed |= self._parameters.select(lesson)

    def _send_reset(self, links: Sequence[UnityLink]) -> None:
        assert self.info.time_scale
        for link in (link for link in links if not link.is_lost):
            self._release_copy(link.index)
            settings = side_channels.engine_settings(self.info.time_scale) + self._parameters.records(
                only_drawn=False
            )
            link.send(
                messages.Envelope(input={"step": {"command": messages.RESET, "side_channels": settings}})
            )
        self._ask(links, self._read)

    def _exchange(self) -> None:
        for link in self._copies:
            envelope = messages.Envelope()
            step = envelope.input.step
            step.SetInParent()
            for key, name, slots in self._requests[link.index]:
                replies = step.behaviors.add(key=key).value.actions
                actions = {path: leaf[slots] for path, leaf in self.buffers[name].actions.items()}
                self._behaviors[name].write_actions(replies, actions, self._has_old_actions)
            if self._lesson_changed or self._episode_ended:
                step.side_channels = self._parameters.records(only_drawn=not self._lesson_changed)
            link.send(envelope)
        self._lesson_changed = self._episode_ended = False
        self._ask(self._copies, self._read)

    def _clear_reports(self) -> None:
        super()._clear_reports()
        self.statistics = []

    def _read(self, link: UnityLink) -> None:
        output = link.receive()
        if output.init.protocol and not output.HasField("step"):
            raise GameLost("began a new session, as it does when it is started again after a crash")
        if not output.HasField("step"):
            raise EnvApiError("sent a message that holds no step")
        self._descriptions |= {description.name: description for description in output.init.behaviors}
        self._requests[link.index] = []
        for entry in output.step.behaviors:
            if agents := entry.value.agents[:]:
                self._read_list(link.index, entry.key, agents)
        if data := output.step.side_channels:
            self.statistics = [*self.statistics, *self._statistics.read(data)]

    def _describe_failure(self, failure: EnvError) -> str:
        """Names the sensor that has given a NaN."""
        text = super()._describe_failure(failure)
        for name in self._behaviors.keys() & (failure.slots or {}):
            for leaf, sensor in self._behaviors[name].sensor_names.items():
                if str(failure).startswith(f"gave {leaf}["):
                    return joined(text, f"That is the sensor {sensor} of {name}.")
        return text

    def _read_list(self, copy: int, key: str, agents: Sequence[Any]) -> None:
        """Writes one team's agents into their behavior's buffers."""
        name, team = self._teams.get(key) or self._add_team(key, agents[0])
        behavior, slots = self._behaviors[name], self._slots[name]
        asking = [agent for agent in agents if not agent.done]
        if len(asking) < len(agents):
            released = [(slots.release((copy, agent.id)), agent) for agent in agents if agent.done]
            # An agent has no slot if it has not decided since its last ending, and then nothing has ended.
            if ended := [agent for slot, agent in released if slot is not None]:
                rows = np.array([slot for slot, _ in released if slot is not None])
                buffers = self.buffers[name]
                truncated = np.array([agent.truncated for agent in ended])
                buffers.write_outcome(rows, behavior.rewards(ended), ~truncated, truncated)
                buffers.group[rows], buffers.group_reward[rows] = 0, [agent.group_reward for agent in ended]
                if cut_short := [agent for agent in ended if agent.truncated]:
                    buffers.write_obs(rows[truncated], behavior.observations(cut_short), final=True)
                self._episode_ended = True
        if not asking:
            return
        ids = [(copy, agent.id) for agent in asking]
        if len(set(ids)) < len(ids):
            raise EnvApiError(f"asked twice at once for the action of one agent of {name}")
        rows, plays_on = slots.take(ids)
        if len(slots) > self.max_slots(name):
            raise EnvApiError(f"has more than the limit of {MAX_AGENTS:,} agents of {name} in an episode")
        buffers = self._buffers_for(name, behavior.spec, int(rows.max()) + 1)
        self._requests[copy].append(_Request(key, name, rows))
        buffers.write_obs(rows, behavior.observations(asking))
        if buffers.mask is not None:
            buffers.mask[rows] = behavior.masks(asking)
        # A reward before an episode's first decision counts for nothing.
        buffers.reward[rows[plays_on]] = behavior.rewards(asking)[plays_on]
        buffers.decides[rows], buffers.team[rows] = True, team
        groups = [agent.group for agent in asking]
        if any(groups) or self.info.behaviors[name].has_groups:
            group_rewards = np.array([agent.group_reward for agent in asking])
            buffers.group_reward[rows[plays_on]] = group_rewards[plays_on]
            self._write_groups(name, copy, rows, groups)

    def _add_team(self, key: str, agent: Any) -> tuple[str, int]:
        team = key.partition("?team=")[2] or "0"
        if key not in self._descriptions or not team.removeprefix("-").isdecimal() or len(team) > 11:
            raise EnvApiError(f"sent agents of {key!r:.80}, a behavior that it has not described")
        behavior = UnityBehavior(self._descriptions[key], agent, self._images)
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
        if behavior.misreadings:
            self._add_metadata(misread_sensors={x: b.misreadings for x, b in self._behaviors.items()})
            self._warn_of_raw_images(
                " Its models for the game undo that, except for those that 0.1.0 wrote, which do not play."
            )
        self._ask_for_network(name, behavior.network)
        self._teams[key] = name, int(team)
        return self._teams[key]

    def _ask_for_network(self, behavior: str, network: dict[str, list[str]]) -> None:
        if "entities" in network and unity_package.has_barracuda(self.info.metadata["unity_package"] or ""):
            network = network | {"entities": []}  # since no model for this game could hold attention
        self.info = dataclasses.replace(
            self.info, sensor_networks={**self.info.sensor_networks, behavior: network}
        )
