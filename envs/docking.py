"""Fly a drifting pod to its port, and arrive slowly. Only docking is rewarded.

From far away a random policy never docks, so plain PPO has nothing to learn from. The config's curriculum
starts close to the port and moves out.

    python -m ppo_jax.train envs/docking.yaml
    python -m ppo_jax.train envs/docking.yaml curriculum=null
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj

Params = Mapping[str, Any]

EDGE = 35.0  # metres from the port; a pod that goes further is lost


class Docking(pj.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))  # the position and the velocity
    action_space = gym.spaces.Box(-1.0, 1.0, (2,))
    action_names = ("thrust right", "thrust up")
    max_episode_steps = 100
    dt = 0.1
    default_params = {"distance": 25.0, "thrust": 2.0, "reach": 0.4, "safe_speed": 0.6}

    def reset(self, key: jax.Array, params: Params) -> tuple[jax.Array, pj.TimeStep]:
        angle = jax.random.uniform(key, maxval=2 * jnp.pi)
        state = params["distance"] * jnp.array([jnp.cos(angle), jnp.sin(angle), 0, 0])
        return state, pj.TimeStep(obs=state)

    def step(self, key: jax.Array, state: Any, action: Any, params: Params) -> tuple[jax.Array, pj.TimeStep]:
        velocity = state[2:] + params["thrust"] * action * self.dt
        place = state[:2] + velocity * self.dt
        distance, state = jnp.linalg.norm(place), jnp.concatenate([place, velocity])
        docked = (distance < params["reach"]) & (jnp.linalg.norm(velocity) < params["safe_speed"])
        return state, pj.TimeStep(obs=state, reward=1.0 * docked, terminated=docked | (distance > EDGE))

    def render(self, state: Any, params: Params) -> np.ndarray:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (1200, 800), "#1c2230")  # twice the size, for smooth edges
        draw = ImageDraw.Draw(image)
        for star in np.random.default_rng(0).uniform(0, (1200, 800), (90, 2)):
            draw.circle(star.tolist(), 2, "#8791a5")
        draw.circle((600, 400), 15 * float(params["reach"]) + 12, None, "#56c08a", 6)
        pod, ahead = (np.array([state[:2], state[:2] + 0.5 * state[2:]]) * (15, -15) + (600, 400)).tolist()
        is_safe = np.linalg.norm(state[2:]) < params["safe_speed"]
        draw.line([*pod, *ahead], "#56c08a" if is_safe else "#ee8c3a", 5)
        draw.circle(pod, 10, "#f7f5f0")
        return np.array(image.reduce(2))
