"""This module encodes features into the one vector that the dense layers read.

Images go through a built-in CNN, unless `network.encoder` names a user's flax module for the observation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.preprocessing import NATURE_MIN_SIDE, Features, flattened
from ppo_jax.utils import imports

RELU_INIT = nn.initializers.orthogonal(math.sqrt(2))

_NATURE_MAX_SIDE = 256  # its dense layer grows with the area, to 26 million weights here
_SMALL_SIDE = 12  # the small network halves an image until no side is longer

_STATELESS_HINT = (
    "An encoder holds only parameters and draws nothing: use LayerNorm or GroupNorm, and no Dropout."
)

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
        leaves = [_scale_bytes(features.separate[name]) for name in sorted(features.separate)]
        parts = [Cnn(cnn, dtype, name=f"cnn_{i}")(x) if x.ndim == 4 else x for i, x in enumerate(leaves)]
    return jnp.concatenate([features.vector, *parts], 1)


def user_encoder_input(features: Features) -> Any:
    """Returns the observation as a user's encoder gets it.

    That is one array for a plain space, and otherwise a dict by the keys that `network.critic_only` takes.
    """
    leaves = {name.removeprefix("obs."): _scale_bytes(x) for name, x in features.separate.items()}
    return leaves["obs"] if "obs" in features.separate else leaves


def _scale_bytes(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * (1 / 255) if x.dtype == jnp.uint8 else x


def load_encoder(config: NetworkConfig, examples: list[Any]) -> MakeEncoder:
    """Imports the user's encoder, checks it, and returns a function that makes it.

    `examples` have the shapes and dtypes of the batches that it will get.
    """
    assert config.encoder is not None
    module = _resolve_module(config.encoder)
    fields = [field.name for field in dataclasses.fields(module) if field.name not in ("name", "parent")]
    for name in config.encoder_kwargs:
        if name not in fields:
            hint = suggest(name, fields) if fields else "It takes none."
            raise UsageError(f"network.encoder_kwargs.{name} is not a field of {module.__name__}. {hint}")
    make = functools.partial(module, **config.encoder_kwargs)
    for obs in examples:
        _check_encoder(make, module.__name__, obs)
    return make


def _resolve_module(address: str) -> type[nn.Module]:
    try:
        module = imports.resolve(address, "network.encoder", _is_module)
    except UsageError:
        place, _, name = address.partition(":")
        if place != "__main__" or not name:
            raise
        raise UsageError(
            f"network.encoder is {address}, but the program that is running defines no {name}. For a new "
            f"run, name the encoder's file: path/script.py:{name}. For a stored run, use the models in its "
            "exports/ folder, which need no code, or run the command in the folder of script.py as:\n"
            f'  python -c "from script import {name.partition(".")[0]}; '
            'from ppo_jax.__main__ import main; exit(main())" COMMAND ARGUMENTS'
        ) from None
    if not _is_module(module):
        raise UsageError(f"network.encoder: {address} must be a subclass of flax.linen.Module.")
    return module


def _is_module(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _check_encoder(make: MakeEncoder, name: str, obs: Any) -> None:
    """Traces an encoder, and raises `UsageError` unless it is stateless and returns `[batch, width]`."""

    def run(obs: Any) -> Any:
        variables = make().init(jax.random.key(0), obs)
        collections = sorted(set(variables) - {"params"})
        if collections:
            raise UsageError(f"The encoder {name} keeps {collections[0]}. {_STATELESS_HINT}")
        return make().apply(variables, obs)

    try:
        output = jax.eval_shape(run, obs)
    except UsageError:
        raise
    except flax.errors.InvalidRngError as error:
        raise UsageError(f"The encoder {name} draws random numbers. {_STATELESS_HINT}") from error
    except Exception as error:
        input_shapes = jax.tree.map(lambda x: ["batch", *x.shape[1:]], obs)
        raise UsageError(
            f"{imports.explain(f'The encoder {name}', error)}. It was given {input_shapes}."
        ) from error
    batch, shape = jax.tree.leaves(obs)[0].shape[0], getattr(output, "shape", None)
    if (
        shape is None
        or len(shape) != 2
        or shape[0] != batch
        or not jnp.issubdtype(output.dtype, jnp.floating)
    ):
        returned = f"a {type(output).__name__}" if shape is None else f"{output.dtype}{list(shape)}"
        raise UsageError(
            f"The encoder {name} must return floats [batch, width], but for {batch} rows it gave {returned}."
        )
