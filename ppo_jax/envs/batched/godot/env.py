"""This module presents a Godot editor, or copies of a game, as a `BatchedEnv`."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.schema import Config, EnvConfig
from ppo_jax.config.section import Count
from ppo_jax.envs.batched.base import (
    Arrays,
    Decisions,
    Endings,
    Exchange,
    checked_rewards,
    concatenated,
    take_rows,
)
from ppo_jax.envs.batched.episodes import end_metrics
from ppo_jax.envs.batched.game import GameEnv, GameOptions, GameProcess, read_options
from ppo_jax.envs.batched.godot.behavior import GodotBehavior
from ppo_jax.envs.batched.godot.link import GodotLink
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.metrics import MetricRecorder
from ppo_jax.envs.host.watchdog import TICK_SECONDS
from ppo_jax.envs.multi_agent import MAX_AGENTS
from ppo_jax.errors import UsageError
from ppo_jax.spaces import AGENT
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info

EDITOR_PORT = 11008
_TIME_SCALE = 8.0  # Godot's default limit of physics steps in one frame


class GodotOptions(GameOptions):
    """GodotOptions are the `env.kwargs` of a Godot game."""

    action_repeat: Count | None = None


class _Group(NamedTuple):
    """A _Group is the agents of one behavior in one copy."""

    agents: np.ndarray  # their places in the copy's lists
    slots: np.ndarray


class GodotEnv(GameEnv):
    """A GodotEnv is `godot:editor`, or `godot:PATH` for an exported game or a project's folder.

    All agents decide at every exchange. The protocol has no truncation, so every ending is a termination.
    """

    def __init__(self, path: str, label: str, settings: EnvConfig, seed: int) -> None:
        options = read_options(GodotOptions, settings, label)
        super().__init__(path, label, settings, options)
        if self._is_editor and (options.time_scale or options.action_repeat):
            raise UsageError(
                "env.kwargs.time_scale and action_repeat cannot reach an editor. Set them on the Sync node."
            )
        self.time_scale = None if self._is_editor else options.time_scale or _TIME_SCALE
        self.declared_metrics = settings.metrics
        self._behaviors: dict[str, GodotBehavior] = {}
        self._groups: dict[GodotLink, dict[str, _Group]] = {}
        self._recorders: dict[str, MetricRecorder] = {}
        self._counts: dict[str, int] = {}  # of each behavior's agents in all copies
        with self._closing_on_failure():
            command = [] if self._is_editor else self._command(Path(path), options)
            for index in range(self.num_envs):
                link = GodotLink(self._port(options, EDITOR_PORT, index), settings.timeout_seconds)
                self._copies.append(link)
                if command:
                    link.process = GameProcess(
                        [
                            *command,
                            f"--port={link.port}",
                            f"--env_seed={(seed + index) % 2**31}",
                            *options.arguments,
                        ]
                    )
            self._ask_for_play()
            self._ask(self._shake_hands)
            if (
                options.graphics is None
                and not self._is_editor
                and any(x.dtype == np.uint8 for x in self._leaves())
            ):
                raise UsageError(
                    f"{label} sends images, and a headless camera sees nothing. Set env.kwargs.graphics=true."
                )
        self.max_agents = max(self._counts.values())

    def _command(self, path: Path, options: GodotOptions) -> list[str]:
        path = path.parent if path.name == "project.godot" else path
        return [
            *(_project_command(path) if path.is_dir() else [str(path.absolute())]),
            *([] if options.graphics else ["--headless"]),
            *([] if self.time_scale == 1 else ["--fixed-fps", "60"]),  # which ends the pacing to real time
            f"--speedup={self.time_scale:g}",
            *([f"--action_repeat={options.action_repeat}"] if options.action_repeat else []),
        ]

    def _shake_hands(self, link: GodotLink) -> None:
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
        behaviors = map(GodotBehavior, by_agent("observation_space"), by_agent("action_space"))
        for name, behavior in zip(names, behaviors, strict=True):
            if self._behaviors.setdefault(name, behavior).spec != behavior.spec:
                raise EnvApiError(
                    "has agents with one policy name and different spaces. Give each kind its own name"
                )
        self._groups[link] = {}
        for name in dict.fromkeys(names):
            agents, first = np.flatnonzero(np.array(names) == name), self._counts.get(name, 0)
            self._groups[link][name] = _Group(agents, first + np.arange(len(agents)))
            self.specs[name], self._counts[name] = self._behaviors[name].spec, first + len(agents)

    def _leaves(self) -> list[spaces.Leaf]:
        return [
            x for spec in self.specs.values() for x in spaces.leaves(spec.observation_space, "obs").values()
        ]

    def defaults(self, config: Config) -> dict[str, Any]:
        has_memory = config.env.frame_stack > 1 or any(config.for_behavior(x)[0].memory for x in self.specs)
        fits_godot_model = not has_memory and all(
            isinstance(x, Box) and len(x.shape) == 1 for x in self._leaves()
        )
        return {"export": {"profile": "godot"}} if fits_godot_model else {}

    def reset(self) -> Exchange:
        self._recorders = {name: MetricRecorder(self.declared_metrics) for name in self.specs}
        self._ask(lambda link: link.send("reset"))
        return self._receive("reset")

    def step(self, actions: Mapping[str, Arrays]) -> Exchange:
        by_slot = {name: behavior.action_dicts(actions[name]) for name, behavior in self._behaviors.items()}

        def send(link: GodotLink) -> None:
            by_agent = {
                agent: by_slot[name][slot]
                for name, group in self._groups[link].items()
                for agent, slot in zip(group.agents.tolist(), group.slots.tolist(), strict=True)
            }
            link.send("action", action=[by_agent[agent] for agent in range(len(by_agent))])

        self._ask(send)
        return self._receive("step")

    def _receive(self, kind: str) -> Exchange:
        endings: dict[str, list[Endings]] = {}
        decisions: dict[str, list[Decisions]] = {}

        def read(link: GodotLink) -> None:
            count = sum(len(group.agents) for group in self._groups[link].values())
            unplayed = {"reward": [0] * count, "done": [False] * count} if kind == "reset" else {}
            message = {"info": [None] * count} | link.receive(kind) | unplayed
            observed, reward, done, infos = (
                _one_each(message.get(x), count, x) for x in ("obs", "reward", "done", "info")
            )
            rewards, is_done = checked_rewards(reward, count), np.array(list(map(bool, done)))
            for name, (agents, slots) in self._groups[link].items():
                obs, recorder = (
                    self._behaviors[name].observations([observed[i] for i in agents]),
                    self._recorders[name],
                )
                for agent, slot in zip(agents.tolist(), slots.tolist(), strict=True):
                    if infos[agent] and kind == "step":
                        recorder.add(slot, infos[agent])
                if len(rows := np.flatnonzero(is_done[agents])):
                    outcome = take_rows(obs, rows), rewards[agents[rows]], np.zeros(len(rows), bool)
                    part = Endings(slots[rows], *outcome, metrics=end_metrics(recorder, slots[rows]))
                    endings.setdefault(name, []).append(part)
                decisions.setdefault(name, []).append(Decisions(slots, obs, None, rewards[agents]))

        self._ask(read)
        return Exchange(
            {name: concatenated(parts) for name, parts in endings.items()},
            {name: concatenated(parts) for name, parts in decisions.items()},
        )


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
