"""The CartPole-v1 task, in JAX."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.classic import canvas

MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)
_HIGH = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)


class State(NamedTuple):
    """The cart's position and velocity, and the pole's angle and angular velocity."""

    position: jax.Array
    velocity: jax.Array
    angle: jax.Array  # clockwise from upright
    spin: jax.Array


class CartPole(Env):
    """Keep a pole upright on a cart, by pushing the cart left or right."""

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(2)
    action_names = ("left", "right")
    max_episode_steps = 500
    dt = 0.02
    default_params = {
        "gravity": 9.8,
        "cart_mass": 1.0,
        "pole_mass": 0.1,
        "pole_half_length": 0.5,
        "force": 10.0,
        "dt": dt,
    }

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[State, TimeStep]:
        obs = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return State(*obs), TimeStep(obs)

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: EnvParams
    ) -> tuple[State, TimeStep]:
        dt, half_length = params["dt"], params["pole_half_length"]
        total_mass = params["cart_mass"] + params["pole_mass"]
        pole_share = params["pole_mass"] / total_mass
        sin, cos = jnp.sin(state.angle), jnp.cos(state.angle)

        # What the cart's acceleration would be if the pole had no angular acceleration.
        push = (2 * action - 1) * (params["force"] / total_mass)
        base_acceleration = push + pole_share * half_length * state.spin**2 * sin
        angular_acceleration = (params["gravity"] * sin - base_acceleration * cos) / (
            half_length * (4 / 3 - pole_share * cos**2)
        )
        acceleration = base_acceleration - pole_share * half_length * angular_acceleration * cos

        state = State(
            state.position + dt * state.velocity,
            state.velocity + dt * acceleration,
            state.angle + dt * state.spin,
            state.spin + dt * angular_acceleration,
        )
        failed = (jnp.abs(state.position) > MAX_POSITION) | (jnp.abs(state.angle) > MAX_ANGLE)
        return state, TimeStep(jnp.stack(state), reward=1.0, terminated=failed)

    def render(self, state: State, params: EnvParams) -> np.ndarray:
        length = 2 * float(params["pole_half_length"])
        picture = canvas.Canvas(centre=(0, 0.25 + length / 2), span=max(5.8, 2.2 * length))
        picture.line((-MAX_POSITION - 0.3, -0.02), (MAX_POSITION + 0.3, -0.02), 0.02, canvas.DARK_GREY)
        for x in np.linspace(-MAX_POSITION, MAX_POSITION, 9):
            color = canvas.RED if abs(x) == MAX_POSITION else canvas.LIGHT_GREY
            picture.line((x, -0.12), (x, -0.24), 0.02, color)

        cart = np.array([state.position, 0.25])
        hinge = np.array([state.position, 0.36])
        picture.line(cart - (0.24, 0), cart - (-0.24, 0), 0.14, canvas.BLUE)
        for side in (-0.2, 0.2):
            picture.disc((cart[0] + side, 0.09), 0.09, canvas.DARK_GREY)
            picture.disc((cart[0] + side, 0.09), 0.035, canvas.OFF_WHITE)
        tip = hinge + length * canvas.direction(np.pi / 2 - state.angle)
        picture.line(hinge, tip, 0.05, canvas.ORANGE)
        picture.disc(hinge, 0.03, canvas.DARK_GREY)
        return picture.pixels()
