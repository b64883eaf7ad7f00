"""From raw observations to what the networks read."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.policy import normalizer
from ppo_jax.policy.normalizer import Moments


class Features(NamedTuple):
    vector: jax.Array  # [batch, width]: the leaves end to end, floats normalized and choices one-hot


class Featurizer:
    """Has no parameters to learn, so a rollout is featurized once for all its epochs."""

    def __init__(self, space: Space, normalize: bool) -> None:
        self.leaves = spaces.leaves(space, "obs")
        self._normalize = normalize

    def no_moments(self) -> dict[str, Moments]:
        """Empty statistics for each leaf that is normalized."""
        boxes = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Box)}
        return {name: normalizer.no_moments(box.shape) for name, box in boxes.items() if self._normalize}

    def __call__(self, moments: Mapping[str, Moments], obs: Mapping[str, jax.Array]) -> Features:
        parts = [_encode(leaf, moments.get(name), obs[name]) for name, leaf in self.leaves.items()]
        return Features(jnp.concatenate(parts, 1))


def _encode(leaf: spaces.Leaf, moments: Moments | None, x: jax.Array) -> jax.Array:
    """One leaf `[batch, ...]` as floats `[batch, width]`."""
    flat_shape = (x.shape[0], math.prod(x.shape[1:]))
    if isinstance(leaf, Box | MultiBinary):
        x = x.astype(jnp.float32)
        return (x if moments is None else normalizer.standardize(moments, x)).reshape(flat_shape)
    x = x.reshape(flat_shape)
    options = [
        np.arange(start, start + n, dtype=np.int32) for n, start in zip(*spaces.choices(leaf), strict=True)
    ]
    return jnp.concatenate([x[:, i : i + 1] == option for i, option in enumerate(options)], 1).astype(
        jnp.float32
    )
