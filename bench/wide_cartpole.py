"""ppo_jax's form of the workload with 50 observations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box

from bench.workloads import MIXING
from ppo_jax import TimeStep
from ppo_jax.envs.classic.cartpole import CartPole


def _mixed(state: Any, time_step: TimeStep) -> tuple[Any, TimeStep]:
    return state, dataclasses.replace(time_step, obs=time_step.obs @ MIXING)


class WideCartPole(CartPole):
    observation_space = Box(-np.inf, np.inf, MIXING.shape[1:])

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[Any, TimeStep]:
        return _mixed(*super().reset(key, params))

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Mapping[str, Any]
    ) -> tuple[Any, TimeStep]:
        return _mixed(*super().step(key, state, action, params))
