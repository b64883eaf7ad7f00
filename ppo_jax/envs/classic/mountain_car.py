"""MountainCar-v0 and MountainCarContinuous-v0, which share their dynamics and picture."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.classic import canvas

MIN_POSITION, MAX_POSITION = -1.2, 0.6
MAX_SPEED = 0.07


class State(NamedTuple):
    """The car's horizontal position and velocity."""

    position: jax.Array
    velocity: jax.Array  # per step: these tasks have no unit of time


def _drive(state: State, throttle: jax.Array, params: EnvParams) -> tuple[State, jax.Array]:
    """Returns the state after one step at a throttle within [-1, 1], and whether the car is at the goal."""
    acceleration = throttle * params["force"] - params["gravity"] * jnp.cos(3 * state.position)
    velocity = jnp.clip(state.velocity + acceleration, -MAX_SPEED, MAX_SPEED)
    position = jnp.clip(state.position + velocity, MIN_POSITION, MAX_POSITION)
    velocity = jnp.where(position <= MIN_POSITION, jnp.maximum(velocity, 0), velocity)  # the left wall
    arrived = (position >= params["goal_position"]) & (velocity >= params["goal_velocity"])
    return State(position, velocity), arrived


def _ground(x: Any) -> np.ndarray:
    """Returns the points `[..., 2]` of the road at the positions `x`."""
    return np.stack([x, 0.45 * np.sin(3 * x)], axis=-1)


class _MountainCarBase(Env):
    """What the two tasks share: the observation, the reset and the picture."""

    observation_space = Box(
        np.array([MIN_POSITION, -MAX_SPEED], np.float32), np.array([MAX_POSITION, MAX_SPEED], np.float32)
    )

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[State, TimeStep]:
        state = State(jax.random.uniform(key, minval=-0.6, maxval=-0.4), jnp.zeros(()))
        return state, TimeStep(jnp.stack(state))

    def render(self, state: State, params: EnvParams) -> np.ndarray:
        picture = canvas.Canvas(centre=(-0.3, 0.08), span=2.1)
        road = _ground(np.linspace(-1.4, 0.8, 80))
        picture.polygon([*road, (0.8, -1), (-1.4, -1)], canvas.LIGHT_GREEN)
        picture.curve(road, 0.005, canvas.GREEN)
        wall = _ground(MIN_POSITION - 0.06)
        picture.line(wall, wall + 0.1 * canvas.direction(0.75), 0.01, canvas.DARK_GREY)
        flag = _ground(float(params["goal_position"]))
        picture.polygon(flag + np.array([(0, 0.2), (0.1, 0.165), (0, 0.13)]), canvas.ORANGE)
        picture.line(flag, flag + np.array([0, 0.2]), 0.004, canvas.DARK_GREY)

        x = float(state.position)
        slope = np.arctan(1.35 * np.cos(3 * x))
        axes = canvas.direction([slope, slope + np.pi / 2])

        def on_car(forward: float, up: float) -> np.ndarray:
            return _ground(x) + np.array([forward, up]) @ axes

        picture.line(on_car(-0.018, 0.066), on_car(0.006, 0.066), 0.026, canvas.BLUE)
        picture.line(on_car(-0.016, 0.07), on_car(0.006, 0.07), 0.014, canvas.OFF_WHITE)
        picture.line(on_car(-0.05, 0.046), on_car(0.05, 0.046), 0.021, canvas.BLUE)
        for axle in (-0.038, 0.038):
            picture.disc(on_car(axle, 0.024), 0.019, canvas.DARK_GREY)
            picture.disc(on_car(axle, 0.024), 0.007, canvas.OFF_WHITE)
        return picture.pixels()


class MountainCar(_MountainCarBase):
    """Rock a weak car out of a valley, in as few steps as possible."""

    action_space = Discrete(3)
    action_names = ("left", "coast", "right")
    max_episode_steps = 200
    default_params = {"gravity": 0.0025, "force": 0.001, "goal_position": 0.5, "goal_velocity": 0.0}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: EnvParams
    ) -> tuple[State, TimeStep]:
        state, arrived = _drive(state, action - 1, params)
        return state, TimeStep(jnp.stack(state), reward=-1.0, terminated=arrived)


class MountainCarContinuous(_MountainCarBase):
    """Rock a weak car out of a valley, on as little fuel as possible."""

    action_space = Box(-1.0, 1.0, (1,))
    action_names = ("throttle",)
    max_episode_steps = 999
    default_params = {"gravity": 0.0025, "force": 0.0015, "goal_position": 0.45, "goal_velocity": 0.0}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: EnvParams
    ) -> tuple[State, TimeStep]:
        throttle = action[0]
        state, arrived = _drive(state, throttle, params)
        reward = jnp.where(arrived, 100.0, 0.0) - 0.1 * throttle**2
        return state, TimeStep(jnp.stack(state), reward=reward, terminated=arrived)
