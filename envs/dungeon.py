"""Three prisoners must get out of a dungeon, whose gate opens only when one of them fights the dragon.

That one falls, and pays for it. Whoever then reaches the gate earns a reward for the whole group. This is an
example of a group: with `ppo.critic=own` the fallen never learns what its fight was for, and nobody fights.

    python -m ppo_jax.train envs/dungeon.yaml
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

PRISONERS, SIDE = 3, 7
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class State(NamedTuple):
    prisoners: jax.Array  # int [PRISONERS, 2]
    dragon: jax.Array  # int [2], as is the gate
    gate: jax.Array
    is_alive: jax.Array  # bool [PRISONERS]


class Dungeon(pj.MultiAgentEnv):
    # `observe` explains the observation.
    behaviors = {"prisoner": pj.Behavior(gym.spaces.Box(-1.0, 1.0, (7,)), gym.spaces.Discrete(5), PRISONERS)}
    action_names = ("stand", "left", "right", "down", "up")
    max_episode_steps = 30
    dt = 0.2
    default_params = {"price_of_a_fight": 0.2}

    def reset(self, key: jax.Array, params: Params) -> tuple[State, dict[str, pj.TimeStep]]:
        cells = jax.random.choice(key, SIDE * SIDE, (PRISONERS + 2,), replace=False)
        places = jnp.stack(jnp.divmod(cells, SIDE), 1)
        state = State(places[2:], places[0], places[1], jnp.ones(PRISONERS, bool))
        return state, {"prisoner": pj.TimeStep(obs=observe(state), group=1)}

    def step(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[State, dict[str, pj.TimeStep]]:
        moves = jnp.array(MOVES)[action["prisoner"]] * state.is_alive[:, None]
        prisoners = jnp.clip(state.prisoners + moves, 0, SIDE - 1)
        is_open = ~state.is_alive.all()
        falls = (prisoners == state.dragon).all(1) & ~is_open
        is_out = is_open & ((prisoners == state.gate).all(1) & state.is_alive).any()
        state = state._replace(prisoners=prisoners, is_alive=state.is_alive & ~falls)
        time_step = pj.TimeStep(
            obs=observe(state),
            reward=-params["price_of_a_fight"] * falls,
            terminated=falls | is_out,
            group_reward=is_out,
            # A metric is a mean over all prisoners, and only those who are left report it.
            metrics={"escapes": is_out * PRISONERS / jnp.maximum(state.is_alive.sum(), 1)},
        )
        return state, {"prisoner": time_step}

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (1200, 800), "#f7f5f0")  # twice the size, for smooth edges
        draw, is_open = ImageDraw.Draw(image), not state.is_alive.all()
        draw.rounded_rectangle((220, 20, 980, 780), 30, "#ddd6c8", "#9a917e", 6)

        def centre(place: jax.Array) -> list[float]:
            return (place * np.array([104, -104]) + np.array([288, 712])).tolist()

        x, y = centre(state.gate)
        draw.rounded_rectangle((x - 44, y - 44, x + 44, y + 44), 10, "#4c9a5a" if is_open else "#5b5346")
        draw.regular_polygon((*centre(state.dragon), 50), 3, fill="#cdb4a8" if is_open else "#d64e46")
        for index in np.flatnonzero(state.is_alive):
            draw.circle(place := centre(state.prisoners[index]), 30, "#3a6ebe")
            draw.text((place[0], place[1]), str(index + 1), "white", anchor="mm", font_size=36)
        return np.array(image.reduce(2))


def observe(state: State) -> jax.Array:
    """A prisoner sees the way to the dragon and to the gate, and whether that is open.

    It also sees how much nearer than itself the nearest other prisoner is to each of the two.
    """
    ways = jnp.stack([state.dragon, state.gate]) - state.prisoners[:, None]  # [PRISONERS, 2, 2]
    steps = jnp.abs(ways).sum(2)
    is_other = ~np.eye(PRISONERS, dtype=bool) & state.is_alive
    lead = steps - jnp.where(is_other[..., None], steps, 2 * SIDE).min(1)
    is_open = jnp.full((PRISONERS, 1), ~state.is_alive.all())
    return jnp.hstack([ways.reshape(PRISONERS, 4) / SIDE, lead / (2 * SIDE), is_open])
