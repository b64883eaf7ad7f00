"""Translates between a Unity behavior's messages and arrays, for games and demonstrations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiDiscrete, Tuple

from ppo_jax import spaces
from ppo_jax.envs.adapters.unity.messages import CONTINUOUS
from ppo_jax.envs.adapters.unity.options import ImageFormat
from ppo_jax.envs.adapters.unity.sensors import Sensor
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.spaces import Arrays, BehaviorSpec

MAX_ACTIONS = 2**16  # continuous ones, or choices in all branches


class UnityBehavior:
    """Holds a behavior's spaces, as its description and its first agent show them.

    One sensor is a Box and several are a Tuple, in Unity's order. Hybrid actions are a Dict.

    Attributes:
        sensor_names: By leaf of the observation.
        misreadings: By leaf of the observation, its sensor's `misreading` if it has one.
        network: The values of `network.entities` and `network.goal` that its sensors ask for, if any.
    """

    def __init__(self, description: Any, agent: Any, images: ImageFormat) -> None:
        self.name = description.name.partition("?team=")[0]
        self._size, self._branches = description.actions.continuous, list(description.actions.branches)
        if not (self._size or self._branches):
            sizes = list(description.old_sizes)
            self._size, self._branches = (
                (sum(sizes), []) if description.old_kind == CONTINUOUS else (0, sizes)
            )
        if (
            not 0 < self._size + sum(self._branches) <= MAX_ACTIONS
            or min([self._size + 1, *self._branches]) < 1
        ):
            raise EnvApiError(
                f"gives {self.name} {self._size} continuous actions and the branches {self._branches}. Give "
                f"it from 1 to {MAX_ACTIONS:,} actions in its Behavior Parameters"
            )
        if not agent.observations:
            raise EnvApiError(f"gives {self.name} no observation. Add a sensor to its agents")
        self.sensors = [Sensor(observation, images) for observation in agent.observations]
        boxes = [sensor.space for sensor in self.sensors]
        observation_space = boxes[0] if len(boxes) == 1 else Tuple(boxes)
        self.spec = BehaviorSpec(observation_space, self._action_space(), masked=bool(self._branches))
        self._obs_names = list(spaces.leaves(observation_space, "obs"))
        by_leaf = list(zip(self._obs_names, self.sensors, strict=True))
        self.sensor_names = {name: sensor.name for name, sensor in by_leaf}
        self.misreadings = {name: sensor.misreading for name, sensor in by_leaf if sensor.misreading}
        keys = [(name.removeprefix("obs."), sensor) for name, sensor in by_leaf]
        asked = {
            "entities": [key for key, sensor in keys if sensor.is_buffer],
            "goal": [key for key, sensor in keys if sensor.is_goal],
        }
        self.network = {setting: keys for setting, keys in asked.items() if keys}
        is_hybrid = self._size and self._branches
        self._continuous, self._discrete = (
            ("action.continuous", "action.discrete") if is_hybrid else ("action",) * 2
        )

    def _action_space(self) -> Space:
        parts: dict[str, Space] = {}
        if self._size:
            parts["continuous"] = Box(-1, 1, (self._size,), np.float32)
        if self._branches:
            parts["discrete"] = MultiDiscrete(self._branches)
        return Dict(parts) if len(parts) > 1 else parts.popitem()[1]

    def observations(self, agents: Sequence[Any]) -> Arrays:
        by_agent = [agent.observations[:] for agent in agents]
        if set(map(len, by_agent)) != {len(self.sensors)}:
            raise EnvApiError(
                f"has agents of {self.name} with different sensors. Give each kind its own behavior name"
            )
        columns = zip(self._obs_names, self.sensors, zip(*by_agent, strict=True), strict=True)
        return {name: sensor.decode(column) for name, sensor, column in columns}

    def masks(self, agents: Sequence[Any]) -> np.ndarray | None:
        """Returns which choices are allowed, bool `[agents, sum of branches]`."""
        if not (width := sum(self._branches)):
            return None
        none_forbidden = bytes(width)
        rows = [agent.forbidden or none_forbidden for agent in agents]
        if set(map(len, rows)) != {width}:
            raise EnvApiError(f"sent an action mask that does not fit the {width} choices of {self.name}")
        return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width) == 0

    def rewards(self, agents: Sequence[Any]) -> np.ndarray:
        """Returns each agent's own reward plus its group's."""
        return np.array([agent.reward + agent.group_reward for agent in agents])

    def write_actions(self, messages: Any, actions: Arrays, is_old: bool) -> None:
        """Appends `actions` to a list of messages. A game before protocol 1.3 `is_old`."""
        count = len(next(iter(actions.values())))
        if is_old:
            for values in actions["action"].astype("<f4"):
                messages.add(old_values=values.tobytes())
            return
        floats = actions[self._continuous].astype("<f4").tobytes() if self._size else b""
        choices = actions[self._discrete].tolist() if self._branches else [()] * count
        width = 4 * self._size
        for row, discrete in enumerate(choices):
            messages.add(continuous=floats[row * width : (row + 1) * width], discrete=discrete)

    def read_actions(self, messages: Sequence[Any]) -> Arrays:
        """Returns the actions of a demonstration, from the present fields or the old one."""
        actions = {}
        for name, width, is_discrete in (
            (self._continuous, self._size, False),
            (self._discrete, len(self._branches), True),
        ):
            if width:
                rows = [
                    x.discrete[:]
                    if is_discrete and x.discrete
                    else np.frombuffer(x.continuous or x.old_values, "<f4")
                    for x in messages
                ]
                if set(map(len, rows)) != {width}:
                    raise EnvApiError(f"has actions that do not fit those of {self.name}")
                actions[name] = np.array(rows)
        return actions
