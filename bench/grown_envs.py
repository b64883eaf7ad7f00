"""Built-in envs after their users have added to them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import ppo_jax as pj
from ppo_jax.envs.base import EnvParams
from ppo_jax.envs.classic.cartpole import CartPole
from ppo_jax.envs.classic.pendulum import Pendulum

_HIGH = np.array([1, 1, 8, np.inf], np.float32)


class BrakedPendulum(Pendulum):
    """Has a thermometer that says nothing of the task, a stronger motor, and a brake as a second action."""

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Box(np.array([-2.5, 0], np.float32), np.array([2.5, 1], np.float32))
    action_names = ("torque", "brake")  # type: ignore[assignment]

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, pj.TimeStep]:
        return self._sensed(key, *super().reset(key, params))

    def step(
        self, key: jax.Array, state: Any, action: jax.Array, params: EnvParams
    ) -> tuple[Any, pj.TimeStep]:
        state = state._replace(spin=state.spin * (1 - 0.1 * action[1]))
        return self._sensed(key, *super().step(key, state, action[:1], params))

    def _sensed(self, key: jax.Array, state: Any, step: pj.TimeStep) -> tuple[Any, pj.TimeStep]:
        temperature = 300 + 20 * jax.random.normal(jax.random.fold_in(key, 1), (1,))
        return state, dataclasses.replace(step, obs=jnp.concatenate([step.obs, temperature]))


class NoisyCartPole(CartPole):
    """Gives a Dict, with a leaf of noise. A third choice pushes at random."""

    observation_space = Dict(state=CartPole.observation_space, noise=Box(-np.inf, np.inf, (8,)))  # type: ignore[assignment]
    action_space = Discrete(3)
    action_names = ("left", "right", "either")  # type: ignore[assignment]

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, pj.TimeStep]:
        return self._sensed(key, *super().reset(key, params))

    def step(
        self, key: jax.Array, state: Any, action: jax.Array, params: EnvParams
    ) -> tuple[Any, pj.TimeStep]:
        push = jnp.where(action == 2, jax.random.bernoulli(key), action)
        return self._sensed(key, *super().step(key, state, push, params))

    def _sensed(self, key: jax.Array, state: Any, step: pj.TimeStep) -> tuple[Any, pj.TimeStep]:
        noise = jax.random.normal(jax.random.fold_in(key, 1), (8,))
        return state, dataclasses.replace(step, obs={"state": step.obs, "noise": noise})
