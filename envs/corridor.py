"""This is the smallest useful env. The task is to walk to the door at the right end of a corridor.

Run this file to train on it.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp

import ppo_jax as pj

Params = Mapping[str, Any]


class Corridor(pj.Env):
    observation_space = gym.spaces.Box(-1.0, 1.0, (1,))  # the position, from the wall to the door
    action_space = gym.spaces.Discrete(2)
    action_names = ("left", "right")  # for the viewer
    max_episode_steps = 200
    default_params = {"stride": 0.1}

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, pj.TimeStep]:
        position = jax.random.uniform(key, minval=-1.0, maxval=0.0)
        return position, pj.TimeStep(obs=position[None])

    def step(self, key: jax.Array, state: Any, action: Any, params: Params) -> tuple[Any, pj.TimeStep]:
        move = jnp.where(action == 1, params["stride"], -params["stride"])
        position = jnp.clip(state + move, -1.0, 1.0)
        at_door = position >= 1.0
        reward = jnp.where(at_door, 1.0, -0.01)
        return position, pj.TimeStep(obs=position[None], reward=reward, terminated=at_door)


if __name__ == "__main__":
    result = pj.Trainer(Corridor(), pj.Config(total_steps=1_000_000), run_dir="runs/corridor").run()
    policy = pj.load_policy("runs/corridor")
