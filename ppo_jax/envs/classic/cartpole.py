"""CartPole-v1: push a cart left or right to keep a pole upright on it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs import canvas
from ppo_jax.envs.base import Env, TimeStep

MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)
_HIGH = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)


class State(NamedTuple):
    position: jax.Array
    velocity: jax.Array
    angle: jax.Array  # clockwise from upright
    spin: jax.Array


class CartPole(Env):
    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(2)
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

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[State, TimeStep]:
        obs = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return State(*obs), TimeStep(obs)

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[State, TimeStep]:
        dt, arm = params["dt"], params["pole_half_length"]
        mass = params["cart_mass"] + params["pole_mass"]
        pole_share = params["pole_mass"] / mass
        sin, cos = jnp.sin(state.angle), jnp.cos(state.angle)

        # What the cart's acceleration would be if the pole's spin stayed the same.
        drive = (2 * action - 1) * (params["force"] / mass) + pole_share * arm * state.spin**2 * sin
        spin_rate = (params["gravity"] * sin - drive * cos) / (arm * (4 / 3 - pole_share * cos**2))
        acceleration = drive - pole_share * arm * spin_rate * cos

        state = State(
            state.position + dt * state.velocity,
            state.velocity + dt * acceleration,
            state.angle + dt * state.spin,
            state.spin + dt * spin_rate,
        )
        lost = (jnp.abs(state.position) > MAX_POSITION) | (jnp.abs(state.angle) > MAX_ANGLE)
        return state, TimeStep(jnp.stack(state), reward=1.0, terminated=lost)

    def render(self, state: State, params: Mapping[str, Any]) -> np.ndarray:
        length = 2 * float(params["pole_half_length"])
        picture = canvas.Canvas(centre=(0, 0.25 + length / 2), span=max(5.8, 2.2 * length))
        picture.rod((-MAX_POSITION - 0.3, -0.02), (MAX_POSITION + 0.3, -0.02), 0.02, canvas.INK)
        for x in np.linspace(-MAX_POSITION, MAX_POSITION, 9):
            color = canvas.RED if abs(x) == MAX_POSITION else canvas.MIST
            picture.rod((x, -0.12), (x, -0.24), 0.02, color)

        cart = np.array([state.position, 0.25])
        hinge = np.array([state.position, 0.36])
        picture.rod(cart - (0.24, 0), cart - (-0.24, 0), 0.14, canvas.BLUE)
        for side in (-0.2, 0.2):
            picture.disc((cart[0] + side, 0.09), 0.09, canvas.INK)
            picture.disc((cart[0] + side, 0.09), 0.035, canvas.PAPER)
        tip = hinge + length * canvas.direction(np.pi / 2 - state.angle)
        picture.rod(hinge, tip, 0.05, canvas.ORANGE)
        picture.disc(hinge, 0.03, canvas.INK)
        return picture.pixels()
