"""A forager drives to a berry, carries it home, and sets out for the next one.

This is a complete env to copy, with a structured state, two action branches, observations in the agent's own
frame, traced params, a shaped reward, metrics and a picture. Units are metres, seconds and radians.

    python -m ppo_jax.check envs/forager.py:Forager
    python -m ppo_jax.train envs/forager.yaml
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

FIELD = np.array([5.6, 3.6], np.float32)  # from home, at the centre, to the fences
FAR = 14.0  # more than any distance on the field
THROTTLES = (-0.5, 0.0, 0.3, 0.6, 1.0)  # shares of the top speed
TURNS = (-1.0, -0.3, 0.0, 0.3, 1.0)  # shares of the top turn rate; positive is to the left


class State(NamedTuple):
    position: jax.Array  # [2]
    heading: jax.Array  # counterclockwise from the x axis
    speed: jax.Array  # a share of the top speed
    berry: jax.Array  # [2]; moves with the forager while it is carried
    carrying: jax.Array  # bool


class Forager(pj.Env):
    # The berry's direction (ahead, to the left) and distance, the same for home, the speed, and `carrying`.
    observation_space = gym.spaces.Box(
        low=np.array([-1, -1, 0, -1, -1, 0, -1, 0], np.float32),
        high=np.array([1, 1, FAR, 1, 1, FAR, 1, 1], np.float32),
    )
    action_space = gym.spaces.MultiDiscrete([len(THROTTLES), len(TURNS)])
    # For the viewer: the throttles, and then the turns.
    action_names = (
        "back",
        "stop",
        "slow",
        "medium",
        "fast",
        "hard right",
        "right",
        "straight",
        "left",
        "hard left",
    )
    max_episode_steps = 400
    dt = 0.1  # recorded in exported models, so that a game knows how often to ask for an action
    default_params = {
        "dt": dt,
        "top_speed": 3.0,
        "top_turn_rate": 3.0,
        "response_time": 0.3,  # how long the speed takes to follow the throttle
        "reach": 0.5,  # how near counts as arrived
        "progress_reward": 0.1,  # per metre towards the goal
    }

    def reset(self, key: jax.Array, params: Params) -> tuple[State, pj.TimeStep]:
        position_key, heading_key, berry_key = jax.random.split(key, 3)
        state = State(
            position=jax.random.uniform(position_key, (2,), minval=-FIELD, maxval=FIELD),
            heading=jax.random.uniform(heading_key, maxval=2 * jnp.pi),
            speed=jnp.zeros(()),
            berry=grow_berry(berry_key),
            carrying=jnp.array(False),
        )
        return state, pj.TimeStep(obs=observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[State, pj.TimeStep]:
        # The action is traced, so it can index a jax array but not a tuple.
        throttle, turn = jnp.array(THROTTLES)[action[0]], jnp.array(TURNS)[action[1]]
        dt = params["dt"]
        heading = (state.heading + turn * params["top_turn_rate"] * dt) % (2 * jnp.pi)
        speed = throttle + (state.speed - throttle) * jnp.exp(-dt / params["response_time"])
        velocity = speed * params["top_speed"] * unit(heading)
        position = jnp.clip(state.position + velocity * dt, -FIELD, FIELD)

        # No `if` on traced values: compute both sides, and choose with jnp.where.
        goal = jnp.where(state.carrying, 0.0, state.berry)
        distance = jnp.linalg.norm(goal - position)
        arrived = distance < params["reach"]
        picked_up, delivered = arrived & ~state.carrying, arrived & state.carrying
        carrying = state.carrying ^ arrived
        berry = jnp.where(delivered, grow_berry(key), jnp.where(carrying, position, state.berry))

        # Moving away costs what moving closer earns, so driving in circles gains nothing.
        progress = jnp.linalg.norm(goal - state.position) - distance
        reward = 0.5 * picked_up + 1.0 * delivered + params["progress_reward"] * progress

        state = State(position, heading, speed, berry, carrying)
        metrics = {"pickups": picked_up, "deliveries": delivered}  # summed over each episode
        return state, pj.TimeStep(obs=observe(state), reward=reward, metrics=metrics)

    def render(self, state: State, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw  # comes with matplotlib; training never needs it

        # Drawn at twice the size and then reduced, for smooth edges.
        image = Image.new("RGB", (1200, 800), "#f7f5f0")
        draw = ImageDraw.Draw(image)

        def pixels(*points: Any) -> list[float]:
            return (np.array(points) * (100, -100) + (600, 400)).ravel().tolist()

        def disc(centre: Any, radius: float, color: str) -> None:
            draw.circle(pixels(centre), 100 * radius, color)

        fence = (FIELD + 0.3) * (1, -1)
        draw.rounded_rectangle(pixels(-fence, fence), 30, "#d5e8cf", "#8fbb8c", 6)
        for tuft in np.random.default_rng(0).uniform(-FIELD, FIELD, (60, 1, 2)):
            blades = tuft + np.array([(-0.11, 0.1), (0, 0), (0, 0.17), (0, 0), (0.11, 0.1)])
            draw.line(pixels(*blades), "#a9cda3", 3)

        disc((0, 0), float(params["reach"]) + 0.15, "#efe3c2")
        draw.rectangle(pixels((-0.26, 0.08), (0.26, -0.32)), "#fffdf8")
        draw.rectangle(pixels((-0.07, -0.08), (0.07, -0.32)), "#2d3442")
        draw.polygon(pixels((-0.38, 0.06), (0, 0.42), (0.38, 0.06)), "#ee8c3a")

        cos, sin = np.cos(state.heading), np.sin(state.heading)
        outline = [(0.36, 0), (-0.26, 0.24), (-0.14, 0), (-0.26, -0.24)]
        body = np.asarray(state.position) + np.array(outline) @ [(cos, sin), (-sin, cos)]
        draw.polygon(pixels(*body), "#3a6ebe")

        berry = body[0] if state.carrying else np.asarray(state.berry)
        disc(berry + np.array([0.06, 0.15]), 0.07, "#3f8a5a")
        disc(berry, 0.15, "#d64e46")
        disc(berry + np.array([-0.05, 0.05]), 0.035, "#f3b5b0")
        return np.array(image.reduce(2))


def unit(angle: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def grow_berry(key: jax.Array) -> jax.Array:
    """Returns a random position on the field, well away from home."""
    turn, distance = jax.random.uniform(key, (2,))
    return (0.55 + 0.4 * distance) * FIELD * unit(2 * jnp.pi * turn)


def observe(state: State) -> jax.Array:
    """Returns the observation in the forager's frame, where the task is the same in any pose."""
    cos, sin = unit(state.heading)

    def sight(place: jax.Array) -> list[jax.Array]:
        x, y = place - state.position
        distance = jnp.sqrt(x**2 + y**2)
        length = jnp.maximum(distance, 1e-6)  # a carried berry is at distance 0
        return [(cos * x + sin * y) / length, (cos * y - sin * x) / length, distance]

    return jnp.stack([*sight(state.berry), *sight(jnp.zeros(2)), state.speed, state.carrying])


def scripted(obs: np.ndarray) -> tuple[int, int]:
    """Returns a scripted action, for demonstrations: turn towards the goal, and drive once it is ahead."""
    ahead, left = obs[3:5] if obs[7] else obs[:2]
    angle = np.arctan2(left, ahead)
    return 4 if abs(angle) < 1 else 1, int(np.abs(np.array(TURNS) - angle / 0.3).argmin())
