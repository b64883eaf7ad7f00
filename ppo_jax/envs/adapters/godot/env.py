"""Presents a Godot editor, or copies of a game, as a `HostEnv`."""

import dataclasses
import functools
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.schema import EnvConfig
from ppo_jax.config.section import Count
from ppo_jax.envs.adapters.game import GameEnv, GameOptions, read_options
from ppo_jax.envs.adapters.game_copy import GameProcess, executable
from ppo_jax.envs.adapters.godot.behavior import GodotBehavior
from ppo_jax.envs.adapters.godot.link import GodotLink
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.watchdog import TICK_SECONDS
from ppo_jax.envs.multi_agent import MAX_AGENTS
from ppo_jax.envs.simulators import EDITOR
from ppo_jax.errors import UsageError
from ppo_jax.spaces import AGENT
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info

EDITOR_PORT = 11008
_TIME_SCALE = 8.0  # Godot's default limit of physics steps in one frame
_OUTCOME = ("reward", "done", "info")


class GodotOptions(GameOptions):
    """The `env.kwargs` of a Godot game."""

    action_repeat: Count | None = None


class _Group(NamedTuple):
    """The agents of one behavior in one copy."""

    agents: np.ndarray  # their places in the copy's lists
    slots: np.ndarray


class GodotEnv(GameEnv[GodotLink]):
    """`godot:editor`, or `godot:PATH` for an exported game or a project's folder.

    All agents decide at every exchange. The protocol has no truncation, so every ending is a termination.
    """

    def __init__(self, path: str, label: str, settings: EnvConfig) -> None:
        self._options = options = read_options(GodotOptions, settings, label)
        time_scale = None if path == EDITOR else options.time_scale or _TIME_SCALE
        super().__init__(path, label, settings, options, time_scale=time_scale, metrics=settings.metrics)
        if self._is_editor and (options.time_scale or options.action_repeat):
            raise UsageError(
                "env.kwargs.time_scale and action_repeat cannot reach an editor. Set them on the Sync node."
            )
        self._behaviors: dict[str, GodotBehavior] = {}
        self._groups: dict[int, dict[str, _Group]] = {}  # by copy and behavior

    def _launch(self, seed: int) -> None:
        super()._launch(seed)
        leaves = [leaf for buffers in self.buffers.values() for leaf in buffers.layout.obs_leaves.values()]
        has_images = any(leaf.dtype == np.uint8 for leaf in leaves)
        if has_images and self._options.graphics is None and not self._is_editor:
            raise UsageError(
                f"{self.info.label} sends images, and a headless camera sees nothing. Set "
                "env.kwargs.graphics=true."
            )
        if all(isinstance(leaf, Box) and len(leaf.shape) == 1 for leaf in leaves):  # as Godot's models need
            self.info = dataclasses.replace(self.info, defaults={"export": {"profile": "godot"}})

    def _listen(self, index: int) -> GodotLink:
        return GodotLink(index, self._port(self._options, EDITOR_PORT, index), self._timeout)

    def _command(self, link: GodotLink, seed: int) -> list[str]:
        path, options = Path(self._path), self._options
        path = path.parent if path.name == "project.godot" else path
        is_project = path.is_dir() and not (path / "Contents/MacOS").is_dir()
        return [
            *(_project_command(path) if is_project else [executable(path)]),
            *([] if options.graphics else ["--headless"]),
            *([] if self.info.time_scale == 1 else ["--fixed-fps", "60"]),  # or it keeps to real time
            f"--speedup={self.info.time_scale:g}",
            *([f"--action_repeat={options.action_repeat}"] if options.action_repeat else []),
            f"--port={link.port}",
            f"--env_seed={seed}",
            *options.arguments,
        ]

    def _shake_hands(self, link: GodotLink, seed: int) -> None:
        link.accept()
        link.send("handshake", major_version="0", minor_version="7")
        link.send("env_info")
        described = link.receive("env_info")
        if type(count := described.get("n_agents")) is not int or not 1 <= count <= MAX_AGENTS:
            raise EnvApiError(f"has {count!r:.40} agents in training mode. Give it from 1 to {MAX_AGENTS:,}")

        def by_agent(key: str, default: Any = None) -> list[Any]:
            value = described.get(key, default)
            return _one_each(value if isinstance(value, list) else [value] * count, count, key)

        policies = list(map(str, by_agent("agent_policy_names", AGENT)))
        names = [AGENT if len(set(policies)) == 1 else behavior_name(policy) for policy in policies]
        order = "planar" if self._options.raw_images else self._options.pixel_order
        for name, seen, actions in zip(
            names, by_agent("observation_space"), by_agent("action_space"), strict=True
        ):
            behavior = GodotBehavior(seen, actions, order)
            if self._options.raw_images and behavior.colour_images:
                self._warn_of_raw_images()
            if self._behaviors.setdefault(name, behavior).spec != behavior.spec:
                raise EnvApiError(
                    "has agents with one policy name and different spaces. Give each kind its own name"
                )
        self._groups[link.index] = {}
        for name in dict.fromkeys(names):
            agents = np.flatnonzero(np.array(names) == name)
            slots, _ = self._slots[name].take([(link.index, agent) for agent in agents.tolist()])
            self._groups[link.index][name] = _Group(agents, slots)
            self._buffers_for(name, self._behaviors[name].spec, int(slots.max()) + 1)

    def _send_reset(self, links: Sequence[GodotLink]) -> None:
        self._ask(links, lambda link: link.send("reset"))
        self._ask(links, lambda link: self._read(link, "reset"))
        # Many games reset as they end an episode, and the plugin would report that ending at the next step.
        for method in ("set_done_false", "zero_reward"):
            self._ask(links, functools.partial(GodotLink.send, kind="call", method=method))

    def _exchange(self) -> None:
        by_slot = {name: x.action_dicts(self.buffers[name].actions) for name, x in self._behaviors.items()}

        def send(link: GodotLink) -> None:
            by_agent = {
                agent: by_slot[name][slot]
                for name, group in self._groups[link.index].items()
                for agent, slot in zip(group.agents.tolist(), group.slots.tolist(), strict=True)
            }
            link.send("action", action=[by_agent[agent] for agent in range(len(by_agent))])

        self._ask(self._copies, send)
        self._ask(self._copies, lambda link: self._read(link, "step"))

    def _read(self, link: GodotLink, kind: str) -> None:
        groups = self._groups[link.index]
        count, message = sum(len(group.agents) for group in groups.values()), link.receive(kind)
        observed = _one_each(message.get("obs"), count, "obs")
        for name, (agents, slots) in groups.items():
            buffers = self.buffers[name]
            buffers.write_obs(slots, self._behaviors[name].observations([observed[i] for i in agents]))
            buffers.decides[slots] = True
        if kind == "step":
            message = {"info": [None] * count} | message
            self._write_outcomes(groups, *(_one_each(message.get(x), count, x) for x in _OUTCOME))

    def _write_outcomes(
        self, groups: Mapping[str, _Group], rewards: list[object], done: list[object], infos: list[object]
    ) -> None:
        for name, (agents, slots) in groups.items():
            is_done = np.array([bool(done[i]) for i in agents])
            # Newer versions of Godot write NaN as null.
            paid: list[Any] = [math.nan if rewards[i] is None else rewards[i] for i in agents]
            self.buffers[name].write_outcome(slots, paid, is_done, np.zeros_like(is_done))
            for agent, slot in zip(agents.tolist(), slots.tolist(), strict=True):
                if infos[agent]:
                    self._record(name, slot, infos[agent])


def _one_each(values: Any, count: int, key: str) -> list[Any]:
    if not (isinstance(values, list) and len(values) == count):
        raise EnvApiError(
            f"sent {values!r:.200} as {key}, which is not a list of one for each of {count} agents"
        )
    return values


def _project_command(project: Path) -> list[str]:
    """Returns the command that runs a project. One that no editor has opened is imported first."""
    if not (project / "project.godot").exists():
        raise UsageError(f"{project} has no project.godot. Give a project's folder, or an exported game.")
    if not (engine := shutil.which(os.environ.get("GODOT", "godot"))):
        raise UsageError(
            f"{project} is a project, and Godot was not found. Put `godot` on the PATH, or its path in the "
            "environment variable GODOT."
        )
    command = [engine, "--path", str(project.absolute())]
    if not (project / ".godot").exists():
        info(f"Importing {project}.")
        importer = GameProcess([*command, "--headless", "--import"])
        try:
            while importer.exit_status(TICK_SECONDS) is None:
                interrupts.check()
        finally:
            importer.kill()
    return command
