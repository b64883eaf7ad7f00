"""This module holds a mirror-symmetry loss, as legged robots use it to get an even gait.

python -m ppo_jax.train examples/symmetry.yaml
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp


class Symmetry:
    """Symmetry asks that the mirrored observation lead to the mirrored action.

    A mirror takes element `order[i]` to place i, and multiplies it by `signs[i]`. For a robot, the order
    swaps left and right, and the signs flip sideways speeds, roll and yaw. By default nothing is swapped.
    """

    def __init__(
        self,
        obs_signs: Sequence[float],
        action_signs: Sequence[float],
        obs_order: Sequence[int] | None = None,
        action_order: Sequence[int] | None = None,
    ) -> None:
        self.mirror_obs = _mirror(obs_signs, obs_order)
        self.mirror_action = _mirror(action_signs, action_order)

    def __call__(self, policy: Callable[[jax.Array], Mapping[str, jax.Array]], batch: Any) -> jax.Array:
        action = policy(batch.obs)["action_mean"]
        mirrored = policy(self.mirror_obs(batch.obs))["action_mean"]
        return jnp.square(mirrored - self.mirror_action(action)).mean()


def _mirror(signs: Sequence[float], order: Sequence[int] | None) -> Callable[[jax.Array], jax.Array]:
    def mirror(x: jax.Array) -> jax.Array:
        if len(signs) != x.shape[1] or sorted(order or range(len(signs))) != list(range(len(signs))):
            raise ValueError(f"a mirror of {x.shape[1]} elements needs a sign for each, and each index once")
        return x[:, jnp.array(order or range(len(signs)))] * jnp.array(signs)

    return mirror
