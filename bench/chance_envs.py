"""Envs in which a score is easily misread, each in JAX and for Gymnasium."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import ppo_jax as pj

CUES = 8


class Switchback(pj.Env):
    """A corridor of three cells that look alike, where the middle one swaps left and right.

    Each step costs 1. Any fixed action is stuck for good, and the best random policy earns -11.7.
    """

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)
    max_episode_steps = 200

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, pj.TimeStep]:
        return jnp.int32(0), pj.TimeStep(jnp.zeros(1))

    def step(
        self, key: jax.Array, cell: jax.Array, action: jax.Array, params: Any
    ) -> tuple[Any, pj.TimeStep]:
        cell = jnp.maximum(cell + jnp.where((action == 1) != (cell == 1), 1, -1), 0)
        return cell, pj.TimeStep(jnp.zeros(1), -1.0, cell == 3)


class HostSwitchback(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.cell = max(self.cell + (1 if (action == 1) != (self.cell == 1) else -1), 0)
        self.steps += 1
        return np.zeros(1, np.float32), -1.0, self.cell == 3, self.steps == 200, {}


class Lottery(pj.Env):
    """One step. Repeating the cue wins with a chance of 0.5, and any other action with 0.3.

    Each action has a draw of its own, and the noise beside the cue moves a policy that is still learning. So
    two checkpoints have different luck in the same episode.
    """

    observation_space, action_space = Box(-1, 1, (2 * CUES,)), Discrete(CUES)
    max_episode_steps = 1

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, pj.TimeStep]:
        of_cue, of_noise = jax.random.split(key)
        cue = jax.random.randint(of_cue, (), 0, CUES)
        noise = jax.random.uniform(of_noise, (CUES,), minval=-1)
        return cue, pj.TimeStep(jnp.concatenate([jax.nn.one_hot(cue, CUES), noise]))

    def step(self, key: jax.Array, cue: jax.Array, action: jax.Array, params: Any) -> tuple[Any, pj.TimeStep]:
        wins = jax.random.uniform(key, (CUES,))[action] < jnp.where(action == cue, 0.5, 0.3)
        return cue, pj.TimeStep(jnp.zeros(2 * CUES), 1.0 * wins, True)


class HostLottery(gymnasium.Env):
    observation_space, action_space = Lottery.observation_space, Lottery.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue = self.np_random.integers(CUES)
        return np.r_[np.eye(CUES)[self.cue], self.np_random.uniform(-1, 1, CUES)].astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        wins = self.np_random.random(CUES)[action] < (0.5 if action == self.cue else 0.3)
        return np.zeros(2 * CUES, np.float32), float(wins), True, False, {}
