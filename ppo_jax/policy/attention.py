"""Encodes a list of objects as one vector, by masked attention."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ppo_jax.policy.stages import RELU_GAIN, EntityEncoder


class Attention(nn.Module):
    """Embeds each object, and gives each head's weighted sum of the embeddings, `[batch, heads * size]`.

    A head's softmax runs over the objects and one more slot, whose score and embedding are 0. So a list with
    no object gives zeros, and the weights' sum can tell how many there are. The dense layer above stands in
    for the usual projection of values, and the queries for that of keys.
    """

    encoder: EntityEncoder
    dtype: DTypeLike

    @nn.compact
    def __call__(self, objects: jax.Array, context: jax.Array) -> jax.Array:
        """Reads the features of lists, as entities.py makes them.

        Args:
            context: `[batch, (1 + heads) * size]`, from the other inputs: a shift of each object's first
                layer, which lets it relate the object to the agent, and then each head's query.
        """
        batch, size, heads = objects.shape[0], self.encoder.size, self.encoder.heads
        shift, queries = context[:, None, :size], context[:, size:].reshape(batch, heads, size)
        dense = functools.partial(
            nn.Dense, size, dtype=self.dtype, kernel_init=nn.initializers.orthogonal(RELU_GAIN)
        )
        x = nn.relu(dense(use_bias=False, name="dense_0")(objects[..., :-1]) + shift)
        x = nn.relu(dense(name="dense_1")(x))

        present = objects[..., -1:]
        scores = jnp.einsum("bse,bhe->bsh", x, queries).astype(jnp.float32) * (present * size**-0.5)
        top = jax.lax.stop_gradient(jnp.maximum(scores.max(1, keepdims=True), 0))
        weights = jnp.exp(scores - top) * present
        weights /= weights.sum(1, keepdims=True) + jnp.exp(-top)
        return jnp.einsum("bsh,bse->bhe", weights.astype(x.dtype), x).reshape(batch, heads * size)
