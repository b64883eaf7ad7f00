"""A lamp flashes one of four colours. After a dark corridor, only the door of that colour is rewarded.

The walker moves on by itself, so it cannot store the colour in its position or its speed. A
policy without memory can only guess, and earns 0.25. One with memory earns 1.

    python -m ppo_jax.train envs/recall.yaml
    python -m ppo_jax.train envs/recall.yaml network.memory=null
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

COLOURS = ("#d64e46", "#56a070", "#3a6ebe", "#eeb03a")
DARK = len(COLOURS)  # what the lamp shows after the first step


class State(NamedTuple):
    colour: jax.Array
    length: jax.Array  # steps from the lamp to the doors
    position: jax.Array
    opened: jax.Array  # the door that was chosen, or -1


class Recall(pj.Env):
    observation_space = gym.spaces.Dict(
        {"lamp": gym.spaces.Discrete(DARK + 1), "at_doors": gym.spaces.Discrete(2)}
    )
    action_space = gym.spaces.Discrete(len(COLOURS))  # a door; ignored on the way there
    action_names = ("red", "green", "blue", "yellow")
    dt = 0.25
    default_params = {"shortest": 5, "longest": 10}

    def reset(self, key: jax.Array, params: Params) -> tuple[State, pj.TimeStep]:
        colour_key, length_key = jax.random.split(key)
        state = State(
            colour=jax.random.randint(colour_key, (), 0, len(COLOURS)),
            length=jax.random.randint(length_key, (), params["shortest"], params["longest"] + 1),
            position=jnp.array(0),
            opened=jnp.array(-1),
        )
        return state, pj.TimeStep(obs=observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[State, pj.TimeStep]:
        at_doors = state.position == state.length
        state = state._replace(position=state.position + ~at_doors, opened=jnp.where(at_doors, action, -1))
        reward = (state.opened == state.colour).astype(jnp.float32)
        return state, pj.TimeStep(obs=observe(state), reward=reward, terminated=at_doors)

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw  # comes with matplotlib; training never needs it

        # Drawn at twice the size and then reduced, for smooth edges.
        image = Image.new("RGB", (1200, 800), "#f7f5f0")
        draw = ImageDraw.Draw(image)
        draw.rounded_rectangle((60, 320, 1000, 480), 24, "#2d3442")
        draw.rounded_rectangle((900, 80, 1060, 720), 24, "#2d3442")
        doors = [160 * (door + 1) for door in range(len(COLOURS))]
        for y, colour in zip(doors, COLOURS, strict=True):
            draw.rounded_rectangle((1040, y - 60, 1140, y + 60), 14, colour)

        # The viewer keeps a reminder of the colour, as a ring. The policy sees only the lit lamp.
        colour = COLOURS[int(state.colour)]
        draw.line((140, 250, 140, 320), "#2d3442", 10)
        draw.circle((140, 200), 60, colour if state.position == 0 else "#e2e0da", colour, 8)

        along = 140 + 840 * float(state.position) / max(float(state.length), 1)
        walker = (along, 400) if state.opened < 0 else (1090, doors[int(state.opened)])
        draw.circle(walker, 36, "#fffdf8")
        return np.array(image.reduce(2))


def observe(state: State) -> dict[str, jax.Array]:
    return {
        "lamp": jnp.where(state.position == 0, state.colour, DARK),
        "at_doors": (state.position == state.length).astype(jnp.int32),
    }
