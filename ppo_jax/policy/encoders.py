"""Encodes features into the one vector that the dense layers read.

Images go through a built-in CNN and lists of objects through attention, unless `network.encoder` names a
user's flax module for the observation.
"""

from collections.abc import Callable, Sequence
from typing import Any, assert_never

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy import lookup, stages, user_code
from ppo_jax.policy.attention import Attention
from ppo_jax.policy.preprocessing import Columns, Features, flattened, scale_bytes

ENCODER = "encoder"  # the name of a user's encoder among a body's parameters
RELU_INIT = nn.initializers.orthogonal(stages.RELU_GAIN)

# Makes a user's encoder, given the module's name.
MakeEncoder = Callable[..., nn.Module]


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """A ReLU whose gradient reads its output. With its input not kept, cuDNN fuses it into a convolution."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, y, x: jnp.where(y != 0, tangent, 0))  # XLA would turn y > 0 back into x > 0


class Cnn(nn.Module):
    """Encodes images `[batch, height, width, channels]` as vectors `[batch, features]`."""

    encoder: stages.ImageEncoder
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def convolve(conv: stages.Conv, x: jax.Array) -> jax.Array:
            init, window = nn.initializers.orthogonal(conv.gain), (conv.window, conv.window)
            options = {"dtype": self.dtype, "kernel_init": init, "name": conv.name}
            x = nn.Conv(conv.channels, window, conv.stride, conv.padding, **options)(x)
            return _relu(x) if conv.relu else x

        for layer in self.encoder.layers:
            match layer:
                case stages.Conv():
                    x = convolve(layer, x)
                case stages.MaxPool(window, stride, padding):
                    x = nn.max_pool(x, (window, window), (stride, stride), padding)
                case stages.Relu():
                    x = _relu(x)
                case stages.Residual(first, second):
                    x += convolve(second, convolve(first, _relu(x)))
                case _:
                    assert_never(layer)
        dense = nn.Dense(self.encoder.width, dtype=self.dtype, kernel_init=RELU_INIT, name="dense")
        return _relu(dense(flattened(x)))


class Encoded:
    """A body's inputs, with each encoder run once, for the layers that read some or all of them.

    Make and use it inside a compact flax module, which then holds the parameters.
    """

    def __init__(
        self,
        features: Features,
        inputs: Sequence[stages.Input],
        dtype: Any,
        user_encoder: MakeEncoder | None = None,
        actor_memory: jax.Array | None = None,
    ) -> None:
        self._features, self._dtype = features, dtype
        self._outputs: dict[stages.Source, jax.Array] = {}
        context = stages.context_inputs(inputs)
        for stage in (*context, *(x for x in inputs if x not in context)):
            match stage:
                case Columns():
                    continue  # they are read where they are needed, and may be looked up there
                case stages.ImageEncoder():
                    x = Cnn(stage, dtype, name=stage.name)(scale_bytes(features.separate[stage.leaf]))
                case stages.EntityEncoder():
                    queries = self.dense(context, stage.size + stage.width, stage.context_name)
                    x = Attention(stage, dtype, name=stage.name)(features.separate[stage.leaf], queries)
                case stages.UserEncoder():
                    assert user_encoder
                    x = user_encoder(name=ENCODER)(user_encoder_input(features.without(stage.hidden_leaves)))
                case stages.ActorMemory():
                    assert actor_memory is not None
                    x = jax.lax.stop_gradient(actor_memory)
            self._outputs[stage] = x

    def add(self, stage: stages.Source, output: jax.Array) -> None:
        self._outputs[stage] = output

    def side_by_side(self, inputs: Sequence[stages.Source]) -> jax.Array:
        """Returns some of the inputs as float32 `[batch, width]`."""
        parts = [x.read(self._features) if isinstance(x, Columns) else self._outputs[x] for x in inputs]
        return jnp.concatenate(parts or [jnp.zeros((self._features.vector.shape[0], 0))], 1).astype(
            jnp.float32
        )

    def dense(self, inputs: Sequence[stages.Source], width: int, name: str) -> jax.Array:
        """Applies a new dense layer, without its activation, to some of the inputs."""
        looked_up = lookup.wide_inputs(inputs)
        x = self.side_by_side([stage for stage in inputs if stage not in looked_up])
        if looked_up:
            return lookup.LookupDense(width, inputs, self._dtype, name=name)(x, self._features)
        if not inputs:
            return _Bias(width, name=name)(x).astype(self._dtype)
        return nn.Dense(width, dtype=self._dtype, kernel_init=RELU_INIT, name=name)(x)


class _Bias(nn.Module):
    """A dense layer with no input."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return jnp.broadcast_to(bias, (x.shape[0], self.width))


def encode(
    features: Features,
    inputs: Sequence[stages.Input],
    dtype: Any,
    user_encoder: MakeEncoder | None = None,
    actor_memory: jax.Array | None = None,
) -> jax.Array:
    """Returns the inputs side by side, float32 `[batch, width]`.

    Call it inside a compact flax module, which then holds the encoders' parameters.
    """
    return Encoded(features, inputs, dtype, user_encoder, actor_memory).side_by_side(inputs)


def user_encoder_input(features: Features) -> Any:
    """Returns the observation as a user's encoder or module gets it.

    That is one array for a plain space, and otherwise a dict by the keys that `network.critic_only` takes.
    """
    leaves = {name.removeprefix("obs."): scale_bytes(x) for name, x in features.separate.items()}
    return leaves["obs"] if "obs" in features.separate else leaves


def load_encoder(config: NetworkConfig, examples: list[Any]) -> tuple[MakeEncoder, list[int]]:
    """Imports and checks the user's encoder. Returns a function that makes it, and its width on each example.

    `examples` have the shapes and dtypes of the batches that it will get.
    """
    assert config.encoder is not None
    make = user_code.load(config.encoder, config.encoder_kwargs, "network.encoder")
    label, widths = f"The encoder {make.func.__name__}", []
    for obs in examples:
        output, batch = user_code.trace(make, label, obs), jax.tree.leaves(obs)[0].shape[0]
        if not user_code.is_floats(output) or len(output.shape) != 2 or output.shape[0] != batch:
            raise UsageError(
                f"{label} must return floats [batch, width], but for {batch} rows it gave "
                f"{user_code.describe(output)}."
            )
        widths.append(output.shape[1])
    return make, widths
