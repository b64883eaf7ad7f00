"""This module encodes features into the one vector that the dense layers read.

Images go through a built-in CNN, unless `network.encoder` names a user's flax module for the observation.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy import user_code
from ppo_jax.policy.preprocessing import NATURE_MIN_SIDE, Features, flattened, scale_bytes

RELU_INIT = nn.initializers.orthogonal(math.sqrt(2))

_NATURE_MAX_SIDE = 256  # its dense layer grows with the area, to 26 million weights here
_SMALL_SIDE = 12  # the small network halves an image until no side is longer

# Makes a user's encoder, given the module's name.
MakeEncoder = Callable[..., nn.Module]


class Cnn(nn.Module):
    """A Cnn encodes images `[batch, height, width, channels]` as vectors `[batch, features]`."""

    kind: str  # the setting `network.cnn`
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


def encode(features: Features, cnn: str, user_encoder: MakeEncoder | None, dtype: Any) -> jax.Array:
    """Returns all features as one vector, `[batch, width]`.

    Call it inside a compact flax module, which then holds the encoders' parameters.
    """
    if not features.separate:
        return features.vector
    if user_encoder is not None:
        parts = [user_encoder(name="encoder")(user_encoder_input(features))]
    else:
        leaves = [scale_bytes(features.separate[name]) for name in sorted(features.separate)]
        parts = [Cnn(cnn, dtype, name=f"cnn_{i}")(x) if x.ndim == 4 else x for i, x in enumerate(leaves)]
    return jnp.concatenate([features.vector, *parts], 1)


def user_encoder_input(features: Features) -> Any:
    """Returns the observation as a user's encoder or module gets it.

    That is one array for a plain space, and otherwise a dict by the keys that `network.critic_only` takes.
    """
    leaves = {name.removeprefix("obs."): scale_bytes(x) for name, x in features.separate.items()}
    return leaves["obs"] if "obs" in features.separate else leaves


def load_encoder(config: NetworkConfig, examples: list[Any]) -> MakeEncoder:
    """Imports the user's encoder, checks it, and returns a function that makes it.

    `examples` have the shapes and dtypes of the batches that it will get.
    """
    assert config.encoder is not None
    make = user_code.load(config.encoder, config.encoder_kwargs, "network.encoder")
    label = f"The encoder {make.func.__name__}"
    for obs in examples:
        output, batch = user_code.trace(make, label, obs), jax.tree.leaves(obs)[0].shape[0]
        if not user_code.is_floats(output) or len(output.shape) != 2 or output.shape[0] != batch:
            raise UsageError(
                f"{label} must return floats [batch, width], but for {batch} rows it gave "
                f"{user_code.describe(output)}."
            )
    return make
