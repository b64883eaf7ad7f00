"""MountainCar-v0: rock a weak car out of a valley, in as few steps as possible."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete

from ppo_jax.envs.base import TimeStep
from ppo_jax.envs.classic.valley import State, Valley, drive


class MountainCar(Valley):
    action_space = Discrete(3)
    max_episode_steps = 200
    default_params = {"gravity": 0.0025, "force": 0.001, "goal_position": 0.5, "goal_velocity": 0.0}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[State, TimeStep]:
        state, arrived = drive(state, action - 1, params)
        return state, TimeStep(jnp.stack(state), reward=-1.0, terminated=arrived)
