"""A picker walks among 1 to 20 red and blue berries. One of its own colour pays 1, and any other costs 1.

It sees the berries as a list, in which a row of zeros is an empty slot. A picked berry grows again elsewhere.

    python -m ppo_jax.train envs/berries.yaml
    python -m ppo_jax.train envs/berries.yaml network.entities=[]
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

STRIDE, REACH = 0.1, 0.12  # in a field from -1 to 1
COLOURS = {1: "#d64e46", -1: "#3a6ebe"}


class State(NamedTuple):
    position: jax.Array  # [2]
    colour: jax.Array  # 1 or -1
    berries: jax.Array  # [slots, 2]
    colours: jax.Array  # [slots]: 1, -1, or 0 for an empty slot


class Berries(pj.Env):
    action_space = gym.spaces.Box(-1, 1, (2,))
    action_names = ("right", "up")
    max_episode_steps = 100
    dt = 0.1
    default_params = {"fewest": 1, "most": 20}

    def __init__(self, slots: int = 32) -> None:
        self.slots = slots
        self.observation_space = gym.spaces.Dict(
            {
                "picker": gym.spaces.Box(-1, 1, (3,)),  # its position and its colour
                "berries": gym.spaces.Box(-2, 2, (slots, 3)),  # the way to each, and its colour
            }
        )

    def reset(self, key: jax.Array, params: Params) -> tuple[State, pj.TimeStep]:
        count_key, colour_key, place_key = jax.random.split(key, 3)
        count = jax.random.randint(count_key, (), params["fewest"], params["most"] + 1)
        colours = jax.random.rademacher(colour_key, (self.slots,), jnp.float32)
        state = State(
            position=jnp.zeros(2),
            colour=colours[0],  # so that there is always something to pick
            berries=jax.random.uniform(place_key, (self.slots, 2), minval=-1),
            colours=jnp.where(jnp.arange(self.slots) < count, colours, 0),
        )
        return state, pj.TimeStep(obs=observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[State, pj.TimeStep]:
        position = jnp.clip(state.position + STRIDE * action, -1, 1)
        picked = jnp.linalg.norm(state.berries - position, axis=1) < REACH
        regrown = jax.random.uniform(key, state.berries.shape, minval=-1)
        state = state._replace(position=position, berries=jnp.where(picked[:, None], regrown, state.berries))
        return state, pj.TimeStep(obs=observe(state), reward=state.colour * (picked * state.colours).sum())

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw  # comes with matplotlib; training never needs it

        def pixel(place: jax.Array) -> tuple[float, float]:
            return 600 + 330 * float(place[0]), 400 - 330 * float(place[1])

        # Drawn at twice the size and then reduced, for smooth edges.
        image = Image.new("RGB", (1200, 800), "#f7f5f0")
        draw = ImageDraw.Draw(image)
        draw.rounded_rectangle((230, 30, 970, 770), 40, "#dcead8")
        for place, colour in zip(np.asarray(state.berries), np.asarray(state.colours), strict=True):
            if colour:
                draw.circle(pixel(place), 13, COLOURS[int(colour)])
        draw.circle(pixel(state.position), 28, "#fffdf8", COLOURS[int(state.colour)], 9)
        return np.array(image.reduce(2))


def observe(state: State) -> dict[str, jax.Array]:
    rows = jnp.column_stack([state.berries - state.position, state.colours])
    return {
        "picker": jnp.append(state.position, state.colour),
        "berries": jnp.where(state.colours[:, None] != 0, rows, 0),
    }
