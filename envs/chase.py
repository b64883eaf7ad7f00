"""Two hunters chase three runners round a field. A caught runner is out for a while, and then comes back.

This is an example of an env with two behaviors: each has its own spaces and model, and agents leave and join.

    python -m ppo_jax.train envs/chase.yaml
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

HUNTERS, RUNNERS = 2, 3
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)], np.float32)


class State(NamedTuple):
    hunters: jax.Array  # [HUNTERS, 2], within -1 and 1
    runners: jax.Array  # [RUNNERS, 2]
    waits: jax.Array  # [RUNNERS]: steps until a caught runner is back, and 0 for an active one


class Chase(pj.MultiAgentEnv):
    behaviors = {
        # A hunter observes its position, and the offsets to the nearest runner and to the other hunter.
        "hunter": pj.Behavior(gym.spaces.Box(-2.0, 2.0, (6,)), gym.spaces.Box(-1.0, 1.0, (2,)), HUNTERS),
        # A runner observes its position, and the offset to each hunter, nearest first.
        "runner": pj.Behavior(gym.spaces.Box(-2.0, 2.0, (6,)), gym.spaces.Discrete(len(MOVES)), RUNNERS),
    }
    action_names = {
        "hunter": ("x velocity", "y velocity"),
        "runner": ("stand", "left", "right", "down", "up"),
    }
    max_episode_steps = 150
    dt = 0.05
    default_params = {"hunter_speed": 0.05, "runner_speed": 0.08, "reach": 0.12, "wait": 15}

    def reset(self, key: jax.Array, params: Params) -> tuple[State, dict[str, pj.TimeStep]]:
        places = jax.random.uniform(key, (HUNTERS + RUNNERS, 2), minval=-1, maxval=1)
        state = State(places[:HUNTERS], places[HUNTERS:], jnp.zeros(RUNNERS, jnp.int32))
        return state, {name: pj.TimeStep(obs=obs) for name, obs in observe(state).items()}

    def step(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[State, dict[str, pj.TimeStep]]:
        push = action["hunter"] / jnp.maximum(jnp.linalg.norm(action["hunter"], axis=1, keepdims=True), 1)
        hunters = jnp.clip(state.hunters + params["hunter_speed"] * push, -1, 1)
        runners = jnp.clip(state.runners + params["runner_speed"] * jnp.array(MOVES)[action["runner"]], -1, 1)

        distances = jnp.linalg.norm(runners - hunters[:, None], axis=2)  # [HUNTERS, RUNNERS]
        touches = (distances < params["reach"]) & (state.waits == 0)
        caught, catches = touches.any(0), touches.sum(1)
        waits = jnp.where(caught, params["wait"], jnp.maximum(state.waits - 1, 0))
        anywhere = jax.random.uniform(key, (RUNNERS, 2), minval=-1, maxval=1)
        state = State(hunters, jnp.where(state.waits[:, None] > 0, anywhere, runners), waits)

        obs = observe(state)
        return state, {
            "hunter": pj.TimeStep(obs=obs["hunter"], reward=catches, metrics={"catches": catches}),
            "runner": pj.TimeStep(
                obs=obs["runner"], reward=0.01 - caught, terminated=caught, active=waits == 0
            ),
        }

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (1200, 800), "#f7f5f0")  # twice the size, for smooth edges
        draw = ImageDraw.Draw(image)
        draw.rounded_rectangle((220, 20, 980, 780), 30, "#d5e8cf", "#8fbb8c", 6)

        def draw_agent(index: int, centre: list[float], radius: int, colour: str) -> None:
            draw.circle(centre, radius, colour)
            number = str(index + 1)  # as the viewer counts
            draw.text((centre[0], centre[1]), number, "white", anchor="mm", font_size=32)

        for index, place in enumerate(state.hunters):
            draw_agent(index, (place * (345, -345) + (600, 400)).tolist(), 28, "#d64e46")
        for index, (place, wait) in enumerate(zip(state.runners, state.waits, strict=True)):
            if wait:  # a caught runner is drawn beside the field
                draw_agent(index, [1080, 330 + 70 * index], 20, "#8fa9d4")
            else:
                draw_agent(index, (place * (345, -345) + (600, 400)).tolist(), 20, "#3a6ebe")
        return np.array(image.reduce(2))


def observe(state: State) -> dict[str, jax.Array]:
    ways = state.runners - state.hunters[:, None]  # [HUNTERS, RUNNERS, 2]
    distances = jnp.linalg.norm(ways, axis=2)
    prey = ways[jnp.arange(HUNTERS), jnp.where(state.waits == 0, distances, jnp.inf).argmin(1)]
    threats = jnp.where((distances[0] < distances[1])[:, None], -ways, -ways[::-1])
    return {
        "hunter": jnp.hstack([state.hunters, prey, state.hunters[::-1] - state.hunters]),
        "runner": jnp.hstack([state.runners, *threats]),
    }
