"""The Pendulum-v1 task, in JAX."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.classic import canvas

MAX_SPIN = 8.0
MAX_TORQUE = 2.0
_HIGH = np.array([1, 1, MAX_SPIN], np.float32)


class State(NamedTuple):
    """The rod's angle and angular velocity."""

    angle: jax.Array  # counterclockwise from upright, within [-pi, pi]
    spin: jax.Array


def wrap_angle(angle: jax.Array) -> jax.Array:
    """Returns the same angle within [-pi, pi], so that float32 stays precise as a joint keeps rotating."""
    return angle - math.tau * jnp.round(angle / math.tau)


def _observe(state: State) -> jax.Array:
    return jnp.stack([jnp.cos(state.angle), jnp.sin(state.angle), state.spin])


class Pendulum(Env):
    """Swing a rod up with a weak motor, and hold it there."""

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Box(-MAX_TORQUE, MAX_TORQUE, (1,))
    action_names = ("torque",)
    max_episode_steps = 200
    dt = 0.05
    default_params = {"gravity": 10.0, "mass": 1.0, "length": 1.0, "dt": dt}

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[State, TimeStep]:
        angle, spin = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        state = State(jnp.pi * angle, spin)
        return state, TimeStep(_observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: EnvParams
    ) -> tuple[State, TimeStep]:
        dt, mass, length = params["dt"], params["mass"], params["length"]
        torque = action[0]
        cost = state.angle**2 + 0.1 * state.spin**2 + 0.001 * torque**2

        inertia = mass * length**2 / 3  # of a uniform rod about its end
        gravity_torque = mass * params["gravity"] * length / 2 * jnp.sin(state.angle)
        spin = jnp.clip(state.spin + dt / inertia * (gravity_torque + torque), -MAX_SPIN, MAX_SPIN)
        state = State(wrap_angle(state.angle + dt * spin), spin)
        return state, TimeStep(_observe(state), reward=-cost)

    def render(self, state: State, params: EnvParams) -> np.ndarray:
        picture = canvas.Canvas(centre=(0, 0), span=4.0)
        for mark in canvas.direction(np.arange(24) * np.pi / 12):
            picture.disc(1.18 * mark, 0.015, canvas.LIGHT_GREY)
        picture.disc((0, 1.18), 0.04, canvas.GREEN)

        angle = np.pi / 2 + float(state.angle)
        if abs(state.spin) > 0.1:  # a trail whose length shows the speed
            trail = canvas.direction(np.linspace(angle - 0.12 * float(state.spin), angle, 24))
            picture.curve(trail, 0.03, canvas.LIGHT_GREY)
        picture.line((0, 0), canvas.direction(angle), 0.075, canvas.ORANGE)
        picture.disc((0, 0), 0.12, canvas.BLUE)
        picture.disc((0, 0), 0.04, canvas.OFF_WHITE)
        return picture.pixels()
