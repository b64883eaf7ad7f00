"""What the two mountain cars share: the valley, the car's motion in it, and its picture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from ppo_jax.envs import canvas
from ppo_jax.envs.base import Env, TimeStep

LEFT, RIGHT = -1.2, 0.6
MAX_SPEED = 0.07


class State(NamedTuple):
    position: jax.Array
    velocity: jax.Array  # per step: these tasks have no unit of time


def drive(state: State, throttle: jax.Array, params: Mapping[str, Any]) -> tuple[State, jax.Array]:
    """The state after one step at a throttle within [-1, 1], and whether the car is at the goal."""
    pull = throttle * params["force"] - params["gravity"] * jnp.cos(3 * state.position)
    velocity = jnp.clip(state.velocity + pull, -MAX_SPEED, MAX_SPEED)
    position = jnp.clip(state.position + velocity, LEFT, RIGHT)
    velocity = jnp.where(position <= LEFT, jnp.maximum(velocity, 0), velocity)  # a wall, on the left only
    arrived = (position >= params["goal_position"]) & (velocity >= params["goal_velocity"])
    return State(position, velocity), arrived


def _ground(x: Any) -> np.ndarray:
    return np.stack([x, 0.45 * np.sin(3 * x)], axis=-1)


class Valley(Env):
    observation_space = Box(
        np.array([LEFT, -MAX_SPEED], np.float32), np.array([RIGHT, MAX_SPEED], np.float32)
    )

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[State, TimeStep]:
        state = State(jax.random.uniform(key, minval=-0.6, maxval=-0.4), jnp.zeros(()))
        return state, TimeStep(jnp.stack(state))

    def render(self, state: State, params: Mapping[str, Any]) -> np.ndarray:
        picture = canvas.Canvas(centre=(-0.3, 0.08), span=2.1)
        road = _ground(np.linspace(-1.4, 0.8, 80))
        picture.polygon([*road, (0.8, -1), (-1.4, -1)], canvas.MEADOW)
        picture.band(road, 0.005, canvas.GREEN)
        wall = _ground(LEFT - 0.06)
        picture.rod(wall, wall + 0.1 * canvas.direction(0.75), 0.01, canvas.INK)
        flag = _ground(float(params["goal_position"]))
        picture.polygon(flag + np.array([(0, 0.2), (0.1, 0.165), (0, 0.13)]), canvas.ORANGE)
        picture.rod(flag, flag + np.array([0, 0.2]), 0.004, canvas.INK)

        x = float(state.position)
        slope = np.arctan(1.35 * np.cos(3 * x))
        axes = canvas.direction([slope, slope + np.pi / 2])

        def on_car(forward: float, up: float) -> np.ndarray:
            return _ground(x) + np.array([forward, up]) @ axes

        picture.rod(on_car(-0.018, 0.066), on_car(0.006, 0.066), 0.026, canvas.BLUE)
        picture.rod(on_car(-0.016, 0.07), on_car(0.006, 0.07), 0.014, canvas.PAPER)
        picture.rod(on_car(-0.05, 0.046), on_car(0.05, 0.046), 0.021, canvas.BLUE)
        for axle in (-0.038, 0.038):
            picture.disc(on_car(axle, 0.024), 0.019, canvas.INK)
            picture.disc(on_car(axle, 0.024), 0.007, canvas.PAPER)
        return picture.pixels()
