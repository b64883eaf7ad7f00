"""Connect Four: a two-sided game with masks, for self-play.

Both players are agents of one behavior, and each sees the board as its own. They act at every step: the mask
leaves the one whose turn it is not a single choice, to wait.

    python -m ppo_jax.train envs/connect_four.yaml
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

ROWS, COLUMNS = 6, 7
LINES = np.array(
    [
        [(row + i * up) * COLUMNS + column + i * across for i in range(4)]
        for row in range(ROWS)
        for column in range(COLUMNS)
        for up, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * up < ROWS and 0 <= column + 3 * across < COLUMNS
    ]
)


class State(NamedTuple):
    discs: jax.Array  # bool [players, ROWS, COLUMNS]; row 0 is the bottom
    mover: jax.Array


class ConnectFour(pj.MultiAgentEnv):
    # Its own discs, the other's, and whether it is to move. The last action is to wait.
    behaviors = {
        "player": pj.Behavior(
            gym.spaces.MultiBinary(2 * ROWS * COLUMNS + 1), gym.spaces.Discrete(COLUMNS + 1), 2
        )
    }
    dt = 0.4

    def reset(self, key: jax.Array, params: Params) -> tuple[State, dict[str, pj.TimeStep]]:
        state = State(jnp.zeros((2, ROWS, COLUMNS), bool), jnp.int32(0))
        return state, {"player": pj.TimeStep(**observe(state))}

    def step(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[State, dict[str, pj.TimeStep]]:
        column = action["player"][state.mover]
        row = state.discs[:, :, column].sum()
        discs = state.discs.at[state.mover, row, column].set(True)
        won = discs[state.mover].ravel()[LINES].all(1).any()
        reward = won * jnp.where(jnp.arange(2) == state.mover, 1.0, -1.0)
        state = State(discs, 1 - state.mover)
        over = won | discs.any(0).all()
        return state, {"player": pj.TimeStep(**observe(state), reward=reward, terminated=over)}

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (1200, 800), "#f7f5f0")  # twice the size, for smooth edges
        draw = ImageDraw.Draw(image)
        draw.rounded_rectangle((195, 20, 1005, 720), 30, "#3a6ebe")
        colours = ("#f7f5f0", "#d64e46", "#eeb03a")
        for (row, column), owner in np.ndenumerate(state.discs[0] + 2 * state.discs[1]):
            draw.circle((270 + 110 * column, 645 - 110 * row), 44, colours[owner])
        for column in range(COLUMNS):
            draw.text((270 + 110 * column, 760), str(column + 1), "#2d3442", anchor="mm", font_size=40)
        draw.circle((1100, 95), 30, colours[1 + int(state.mover)])  # whose turn it is
        return np.array(image.reduce(2))


def observe(state: State) -> dict[str, Any]:
    moves = (jnp.arange(2) == state.mover)[:, None]
    discs, has_room = state.discs.reshape(2, -1), ~state.discs[:, -1].any(0)
    return {
        "obs": jnp.hstack([discs, discs[::-1], moves]),
        "action_mask": jnp.hstack([has_room & moves, ~moves]),
    }
