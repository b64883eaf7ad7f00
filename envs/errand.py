"""A walker on a grid is sent to the disc or to the square. That one pays 1, and the other costs 1.

Only the goal says which, so the same picture has opposite rewards.

    python -m ppo_jax.train envs/errand.yaml
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

SIDE = 7
MOVES = np.array([[0, -1], [0, 1], [-1, 0], [1, 0]])
STEP_COST = 0.01


class State(NamedTuple):
    walker: jax.Array  # [2]: its column and its row
    places: jax.Array  # [2, 2]: those of the disc, and of the square
    target: jax.Array  # 0 for the disc


class Errand(pj.Env):
    observation_space = gym.spaces.Dict(
        {"ways": gym.spaces.Box(-SIDE, SIDE, (4,)), "target": gym.spaces.Discrete(2)}
    )
    action_space = gym.spaces.Discrete(len(MOVES))
    action_names = ("up", "down", "left", "right")
    max_episode_steps = 40
    dt = 0.25

    def reset(self, key: jax.Array, params: Params) -> tuple[State, pj.TimeStep]:
        cell_key, target_key = jax.random.split(key)
        cells = jnp.column_stack(jnp.divmod(jax.random.choice(cell_key, SIDE**2, (3,), replace=False), SIDE))
        state = State(walker=cells[0], places=cells[1:], target=jax.random.randint(target_key, (), 0, 2))
        return state, pj.TimeStep(obs=observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[State, pj.TimeStep]:
        state = state._replace(walker=jnp.clip(state.walker + jnp.asarray(MOVES)[action], 0, SIDE - 1))
        reached = (state.places == state.walker).all(1)
        is_right = reached[state.target]
        return state, pj.TimeStep(
            obs=observe(state),
            reward=jnp.where(is_right, 1.0, jnp.where(reached.any(), -1.0, -STEP_COST)),
            terminated=reached.any(),
            metrics={"is_success": is_right},
        )

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw  # comes with matplotlib; training never needs it

        # Drawn at twice the size and then reduced, for smooth edges.
        image = Image.new("RGB", (1200, 800), "#f7f5f0")
        draw = ImageDraw.Draw(image)

        def box(cell: Any, radius: int) -> tuple[int, ...]:
            x, y = 300 + 100 * int(cell[0]), 100 + 100 * int(cell[1])
            return x - radius, y - radius, x + radius, y + radius

        def shape(kind: int, cell: Any, radius: int) -> None:
            draw.rounded_rectangle(box(cell, radius), 4 if kind else radius, ("#ee8c3a", "#3a6ebe")[kind])

        for cell in np.ndindex(SIDE, SIDE):
            draw.rounded_rectangle(box(cell, 46), 10, "#e2e0da")
        for kind, cell in enumerate(np.asarray(state.places)):
            shape(kind, cell, 32)
        draw.ellipse(box(state.walker, 38), "#2d3442")
        shape(int(state.target), state.walker, 15)  # the walker carries its goal
        return np.array(image.reduce(2))


def observe(state: State) -> dict[str, jax.Array]:
    return {"ways": (state.places - state.walker).ravel().astype(jnp.float32), "target": state.target}
