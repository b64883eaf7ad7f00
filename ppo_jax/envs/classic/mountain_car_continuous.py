"""MountainCarContinuous-v0: rock a weak car out of a valley, on as little fuel as possible."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from ppo_jax.envs.base import TimeStep
from ppo_jax.envs.classic.valley import State, Valley, drive


class MountainCarContinuous(Valley):
    action_space = Box(-1.0, 1.0, (1,))
    max_episode_steps = 999
    default_params = {"gravity": 0.0025, "force": 0.0015, "goal_position": 0.45, "goal_velocity": 0.0}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[State, TimeStep]:
        throttle = action[0]
        state, arrived = drive(state, throttle, params)
        reward = jnp.where(arrived, 100.0, 0.0) - 0.1 * throttle**2
        return state, TimeStep(jnp.stack(state), reward=reward, terminated=arrived)
