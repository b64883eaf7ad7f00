"""This module holds a maze with one winding path and one reward, at its end. Random play never finds it.

python -m ppo_jax.train envs/maze.yaml
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

PLAN = """
S........
########.
.........
.########
.........
########.
G........
"""
CELLS = np.array([list(row) for row in PLAN.split()])
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])


class Maze(pj.Env):
    """A Maze shows the agent its row and column. The shortest path has 38 steps."""

    observation_space = gym.spaces.MultiDiscrete(list(CELLS.shape))
    action_space = gym.spaces.Discrete(len(MOVES))
    action_names = ("up", "right", "down", "left")
    max_episode_steps = 70

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[jax.Array, pj.TimeStep]:
        place = jnp.array(np.argwhere(CELLS == "S")[0])
        return place, pj.TimeStep(obs=place)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[jax.Array, pj.TimeStep]:
        target = jnp.clip(state + jnp.asarray(MOVES)[action], 0, np.array(CELLS.shape) - 1)
        place = jnp.where(jnp.asarray(CELLS == "#")[target[0], target[1]], state, target)
        at_goal = jnp.asarray(CELLS == "G")[place[0], place[1]]
        return place, pj.TimeStep(obs=place, reward=at_goal.astype(jnp.float32), terminated=at_goal)

    def render(self, state: np.ndarray, params: Mapping[str, Any]) -> np.ndarray:
        picture = np.full((*CELLS.shape, 3), 235, np.uint8)
        picture[CELLS == "#"], picture[CELLS == "G"] = (60, 60, 70), (86, 160, 112)
        picture[state[0], state[1]] = (58, 110, 190)
        return picture
