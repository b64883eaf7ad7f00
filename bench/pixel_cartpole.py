"""CartPole in the shape of Atari's games: four frames of 84 x 84 bytes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import TimeStep
from ppo_jax.envs.classic.cartpole import CartPole

_SHAPE = (84, 84, 4)
_LIMITS = np.array([2.4, 3.0, 0.21, 3.5], np.float32)  # of the place, the speed, the angle and its rate


def _drawn(state: Any, time_step: TimeStep) -> tuple[Any, TimeStep]:
    """Each frame shows one observation as a bar, so that drawing costs little beside the network."""
    is_lit = np.linspace(-1, 1, _SHAPE[1], dtype=np.float32)[:, None] < time_step.obs / _LIMITS
    return state, dataclasses.replace(time_step, obs=jnp.broadcast_to(255 * is_lit.astype(jnp.uint8), _SHAPE))


class PixelCartPole(CartPole):
    observation_space: Box[Any] = Box(0, 255, _SHAPE, np.uint8)

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[Any, TimeStep]:
        return _drawn(*super().reset(key, params))

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Mapping[str, Any]
    ) -> tuple[Any, TimeStep]:
        return _drawn(*super().step(key, state, action, params))
