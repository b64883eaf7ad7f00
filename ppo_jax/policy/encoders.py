"""From features to the one vector that the dense layers read."""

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


_STATELESS = "An encoder holds only parameters and draws nothing: use LayerNorm or GroupNorm, and no Dropout."


def load_encoder(config: NetworkConfig, examples: list[Any]) -> MakeEncoder:
    """What makes the encoder. It is tried on `examples`, the shapes of the batches that it will get."""
    assert config.encoder is not None
    module = _find(config.encoder)
    known = [field.name for field in dataclasses.fields(module) if field.name not in ("name", "parent")]
    for name in config.encoder_kwargs:
        if name not in known:
            hint = suggest(name, known) if known else "It takes none."
            raise UsageError(f"network.encoder_kwargs.{name} is not a field of {module.__name__}. {hint}")
    make = functools.partial(module, **config.encoder_kwargs)
    for obs in examples:
        _try(make, module.__name__, obs)
    return make


def _find(address: str) -> type[nn.Module]:
    module = imports.resolve(address, "network.encoder", _is_module)
    if not _is_module(module):
        raise UsageError(f"network.encoder: {address} must be a subclass of flax.linen.Module.")
    return module


def _is_module(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _try(make: MakeEncoder, name: str, obs: Any) -> None:
    def run(obs: Any) -> Any:
        variables = make().init(jax.random.key(0), obs)
        other = sorted(set(variables) - {"params"})
        if other:
            raise UsageError(f"The encoder {name} keeps {other[0]}. {_STATELESS}")
        return make().apply(variables, obs)

    try:
        output = jax.eval_shape(run, obs)
    except UsageError:
        raise
    except flax.errors.InvalidRngError as error:
        raise UsageError(f"The encoder {name} draws random numbers. {_STATELESS}") from error
    except Exception as error:
        given = jax.tree.map(lambda x: ["batch", *x.shape[1:]], obs)
        raise UsageError(f"{imports.explain(f'The encoder {name}', error)}. It was given {given}.") from error
    batch, shape = jax.tree.leaves(obs)[0].shape[0], getattr(output, "shape", None)
    if (
        shape is None
        or len(shape) != 2
        or shape[0] != batch
        or not jnp.issubdtype(output.dtype, jnp.floating)
    ):
        found = f"a {type(output).__name__}" if shape is None else f"{output.dtype}{list(shape)}"
        raise UsageError(
            f"The encoder {name} must return floats [batch, width], but for {batch} rows it gave {found}."
        )
