"""A cart must swing its pole up and balance it, in a wind that is new in each episode.

A real cart would measure only where it and its pole are. The simulator also knows both velocities and the
wind, which it gives as `privileged`. docs/reuse.md trains a teacher with those, and a student without.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Dict

import ppo_jax as pj

Params = Mapping[str, Any]

TRACK = 2.4  # metres to either side
CART, POLE, LENGTH, GRAVITY = 0.5, 0.5, 0.6, 9.8  # kilograms, metres and m/s²
FORCE, SUBSTEPS = 10.0, 4


class State(NamedTuple):
    position: jax.Array
    speed: jax.Array
    angle: jax.Array  # 0 is upright
    spin: jax.Array
    wind: jax.Array  # a force on the cart


def observe(state: State) -> dict[str, jax.Array]:
    return {
        "sensors": jnp.stack([state.position, jnp.cos(state.angle), jnp.sin(state.angle)]),
        "privileged": jnp.stack([state.speed, state.spin, state.wind]),
    }


def moved(state: State, force: jax.Array, dt: float) -> State:
    sin, cos = jnp.sin(state.angle), jnp.cos(state.angle)
    push = (force + state.wind + POLE * LENGTH / 2 * state.spin**2 * sin) / (CART + POLE)
    turning = (GRAVITY * sin - cos * push) / (LENGTH / 2 * (4 / 3 - POLE * cos**2 / (CART + POLE)))
    speed = state.speed + dt * (push - POLE * LENGTH / 2 * turning * cos / (CART + POLE))
    spin = state.spin + dt * turning
    return State(state.position + dt * speed, speed, state.angle + dt * spin, spin, state.wind)


class SwingUp(pj.Env):
    observation_space = Dict(sensors=Box(-jnp.inf, jnp.inf, (3,)), privileged=Box(-jnp.inf, jnp.inf, (3,)))
    action_space = Box(-1.0, 1.0, (1,))
    action_names = ("force",)
    max_episode_steps = 250
    default_params = {"dt": 0.04, "wind": 3.0}

    def reset(self, key: jax.Array, params: Params) -> tuple[State, pj.TimeStep]:
        position, angle, wind = jax.random.uniform(key, (3,), minval=-1.0, maxval=1.0)
        still = jnp.zeros(())
        state = State(0.5 * position, still, jnp.pi + 0.2 * angle, still, params["wind"] * wind)
        return state, pj.TimeStep(observe(state))

    def step(self, key: jax.Array, state: State, action: Any, params: Params) -> tuple[State, pj.TimeStep]:
        for _ in range(SUBSTEPS):
            state = moved(state, FORCE * action[0], params["dt"] / SUBSTEPS)
        height = (1 + jnp.cos(state.angle)) / 2
        reward = height * (1 - 0.5 * jnp.square(state.position / TRACK))
        return state, pj.TimeStep(observe(state), reward, terminated=jnp.abs(state.position) > TRACK)
