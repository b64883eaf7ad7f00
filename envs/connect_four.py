"""Connect Four is a two-player game with action masks, and an example of turns and of self-play.

Both players are agents of one behavior, and take turns. The one to move sees the board from its own side.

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
FEATURES = 2 * (ROWS + 3) * COLUMNS  # `observe` explains them
LINES = np.array(
    [
        [(row + i * up) * COLUMNS + column + i * across for i in range(4)]
        for row in range(ROWS)
        for column in range(COLUMNS)
        for up, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * up < ROWS and 0 <= column + 3 * across < COLUMNS
    ]
)
THROUGH = (LINES[None] == np.arange(ROWS * COLUMNS)[:, None, None]).any(2)  # [cells, lines]


class State(NamedTuple):
    discs: jax.Array  # bool [players, ROWS, COLUMNS]; row 0 is the bottom
    mover: jax.Array


class ConnectFour(pj.MultiAgentEnv):
    behaviors = {"player": pj.Behavior(gym.spaces.MultiBinary(FEATURES), gym.spaces.Discrete(COLUMNS), 2)}
    action_names = tuple(f"column {column + 1}" for column in range(COLUMNS))
    action_areas = tuple(((215 + 110 * i) / 1200, 0.025, (325 + 110 * i) / 1200, 0.9) for i in range(COLUMNS))
    max_episode_steps = ROWS * COLUMNS
    dt = 0.4

    def reset(self, key: jax.Array, params: Params) -> tuple[State, dict[str, pj.TimeStep]]:
        # Each player's first disc falls at random, or two policies would play the same game for ever.
        first, second = jax.random.randint(key, (2,), 0, COLUMNS)
        state = dropped(dropped(State(jnp.zeros((2, ROWS, COLUMNS), bool), jnp.int32(0)), first), second)
        return state, {"player": pj.TimeStep(**observe(state))}

    def step(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[State, dict[str, pj.TimeStep]]:
        mover, state = state.mover, dropped(state, action["player"][state.mover])
        won = state.discs[mover].ravel()[LINES].all(1).any()
        reward = won * jnp.where(jnp.arange(2) == mover, 1.0, -1.0)
        over = won | state.discs.any(0).all()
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
        for player in (0, 1):  # numbered as in the viewer, with a ring round the one to move
            ring = "#2d3442" if player == state.mover else None
            draw.circle((1100, 95 + 110 * player), 44, colours[1 + player], ring, 6)
            draw.text((1100, 95 + 110 * player), str(player + 1), "#2d3442", anchor="mm", font_size=44)
        return np.array(image.reduce(2))


def dropped(state: State, column: jax.Array) -> State:
    row = state.discs[:, :, column].sum()
    return State(state.discs.at[state.mover, row, column].set(True), 1 - state.mover)


def observe(state: State) -> dict[str, Any]:
    """Returns who is to move, with its observation and its action mask.

    A player sees these features for itself and then for its opponent: the discs, and for each column whether
    a move there would add to a line of 1, 2 or 3 discs. The line features are there because a small network
    is slow to find lines from the discs alone.
    """
    discs, heights = state.discs.reshape(2, -1), state.discs.sum((0, 1))
    counts = discs[:, LINES].sum(2)
    landing = jnp.asarray(THROUGH)[jnp.minimum(heights, ROWS - 1) * COLUMNS + jnp.arange(COLUMNS)]
    longest = (jnp.where(counts[::-1] == 0, counts, 0)[:, None] * landing).max(2) * (heights < ROWS)
    own = jnp.hstack([discs, *(longest == n for n in (1, 2, 3))])
    return {"obs": jnp.hstack([own, own[::-1]]), "action_mask": heights < ROWS, "to_move": state.mover}
