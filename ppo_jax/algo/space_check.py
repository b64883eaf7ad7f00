"""Looks on the device for discrete and uint8 observations outside their space.

One-hot encoding would turn such a value into zeros, or a cast wrap it around, and training would go on.
"""

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.batch import EnvBatch, EnvState
from ppo_jax.envs.behaviors import Observation
from ppo_jax.utils.collectives import Collectives
from ppo_jax.utils.space_checks import bounds

PREFIX = "outside:"  # of a metrics column or a key of `Metrics`, neither logged. The leaf's name follows.


def columns(space: Space) -> list[str]:
    """Returns the names of the numbers from `values_outside`."""
    return [PREFIX + name for name in _discrete_leaves(space)]


def values_outside(space: Space, observation: Observation, collectives: Collectives) -> list[jax.Array]:
    """Returns for each discrete leaf a value of it that lies outside its space, or minus infinity."""
    values = []
    for name, leaf in _discrete_leaves(space).items():
        (low, high), x = bounds(leaf), observation.obs[name]
        values.append(collectives.pmax(jnp.where((x < low) | (x > high), x, -jnp.inf).max(initial=-jnp.inf)))
    return values


def misfits(env: EnvBatch, state: EnvState, collectives: Collectives) -> dict[str, jax.Array]:
    """Returns as entries of `Metrics` a value that each narrowed leaf could not hold, or minus infinity."""
    return {
        PREFIX + env.narrowed[name]: collectives.pmax(jnp.where(x != 0, x, -jnp.inf).max())
        for name, x in state.misfits.items()
    }


def _discrete_leaves(space: Space) -> dict[str, spaces.Leaf]:
    return {name: leaf for name, leaf in spaces.leaves(space, "obs").items() if not isinstance(leaf, Box)}
