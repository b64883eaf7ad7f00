"""From features to the one vector that the dense layers read."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.policy.features import Features, flattened
from ppo_jax.policy.images import NATURE_MIN_SIDE

RELU_INIT = nn.initializers.orthogonal(math.sqrt(2))

_NATURE_MAX_SIDE = 256  # its dense layer grows with the area, to 26 million weights here
_SMALL_SIDE = 12  # the small network halves an image until no side is longer

# Makes a user's encoder, given the module's name.
MakeEncoder = Callable[..., nn.Module]


class Cnn(nn.Module):
    """`[batch, height, width, channels]` to `[batch, width]`, by a choice of `network.cnn`."""

    kind: str
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        short, long = sorted(x.shape[1:3])
        fits_nature = short >= NATURE_MIN_SIDE and long <= _NATURE_MAX_SIDE
        if self.kind == "nature" or (self.kind == "auto" and fits_nature):
            # Mnih et al. 2015. A layer is (channels, window, stride).
            layers, padding, width = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "VALID", 512
        else:
            halvings = max(0, math.ceil(math.log2(long / _SMALL_SIDE)))
            strides = [2] * halvings + [1]
            layers, padding, width = [(32 if i else 16, 3, s) for i, s in enumerate(strides)], "SAME", 128
        for i, (channels, window, stride) in enumerate(layers):
            options = {"dtype": self.dtype, "kernel_init": RELU_INIT, "name": f"conv_{i}"}
            x = nn.relu(nn.Conv(channels, (window, window), stride, padding, **options)(x))
        return nn.relu(nn.Dense(width, dtype=self.dtype, kernel_init=RELU_INIT, name="dense")(flattened(x)))


def encode(features: Features, cnn: str, own: MakeEncoder | None, dtype: Any) -> jax.Array:
    """`[batch, width]`. Call it inside a compact module, which then holds the encoders' parameters."""
    if not features.apart:
        return features.vector
    if own is not None:
        parts = [own(name="encoder")(as_given_to_user(features))]
    else:
        leaves = [_from_bytes(features.apart[name]) for name in sorted(features.apart)]
        parts = [Cnn(cnn, dtype, name=f"cnn_{i}")(x) if x.ndim == 4 else x for i, x in enumerate(leaves)]
    return jnp.concatenate([features.vector, *parts], 1)


def as_given_to_user(features: Features) -> Any:
    """The array of a plain space, or a dict by the keys that `network.critic_only` also takes."""
    leaves = {name.removeprefix("obs."): _from_bytes(x) for name, x in features.apart.items()}
    return leaves["obs"] if "obs" in features.apart else leaves


def _from_bytes(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * (1 / 255) if x.dtype == jnp.uint8 else x
