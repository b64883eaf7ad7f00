"""A body and its head as one flat, zero-padded float32 vector, and their gradient likewise.

One vector costs one small XLA kernel to fill and one to sum, however many layers there are. It holds
a few scalars, `log_std`, each layer's bias, and then each layer's weights, row by row.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ppo_jax.backends.mlp import Mlp
from ppo_jax.backends.pallas.tuning import MIN_SIDE, side, spans
from ppo_jax.policy.policy import Params

SCALARS = MIN_SIDE  # room for the loss's coefficients on the way in, and its statistics on the way out


def pad(x: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(x, [(0, size - found) for size, found in zip(shape, x.shape, strict=True)])


class Layout:
    """Layer `i` maps `widths[i]` to `widths[i + 1]`, and the last layer is the head.

    Attributes:
        spans: For the input and each layer's output, the start and size of its chunks.
        widths: Their padded widths.
        log_std_at, bias_at, weights_at: Offsets in the vector. `log_std` lines up with the head's columns.
    """

    def __init__(self, mlp: Mlp, chunk: int) -> None:
        self.mlp = mlp
        self.spans = [spans(width, chunk) for width in (mlp.features, *mlp.hidden)]
        self.spans.append([(0, side(mlp.outputs))])  # in one piece, since the loss reduces across it
        self.widths = [sum(size for _, size in chunks) for chunks in self.spans]
        self.shapes = list(itertools.pairwise(self.widths))
        self.layers = len(self.shapes)
        sizes = [SCALARS, self.widths[-1], *self.widths[1:], *(a * b for a, b in self.shapes)]
        self.log_std_at, *offsets, self.size = itertools.accumulate(sizes)
        self.bias_at, self.weights_at = offsets[: self.layers], offsets[self.layers :]

    def pack(self, params: Params, body: str, scalars: Sequence[jax.Array] = ()) -> jax.Array:
        """`[size]`."""
        mlp = self.mlp
        heads = {"actor": ["actor_head"], "critic": ["critic_head"], "shared": ["actor_head", "critic_head"]}
        head = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *(params[x] for x in heads[body]))
        layers = [*(params[body][f"dense_{i}"] for i in range(len(mlp.hidden))), head]
        parts = [
            *(jnp.reshape(scalar, 1) for scalar in scalars),
            jnp.zeros(SCALARS - len(scalars) + mlp.logits),
            pad(params["log_std"], self.widths[-1] - mlp.logits),
            *(pad(layer["bias"], width) for layer, width in zip(layers, self.widths[1:], strict=True)),
            *(pad(layer["kernel"], *shape).ravel() for layer, shape in zip(layers, self.shapes, strict=True)),
        ]
        return jnp.concatenate(parts, dtype=jnp.float32)

    def unpack(self, packed: jax.Array) -> Params:
        """The parameters, or their gradients, from `[bodies, size]`."""
        mlp = self.mlp

        def dense(body: int, layer: int, first: int, outputs: int) -> Params:
            (rows, columns), start = self.shapes[layer], self.weights_at[layer]
            kernel = packed[body, start : start + rows * columns].reshape(rows, columns)
            return {
                "kernel": kernel[: (mlp.features, *mlp.hidden)[layer], first : first + outputs],
                "bias": packed[body, self.bias_at[layer] + first :][:outputs],
            }

        bodies = {
            name: {f"dense_{i}": dense(body, i, 0, width) for i, width in enumerate(mlp.hidden)}
            for body, name in enumerate(mlp.bodies)
        }
        return bodies | {
            "actor_head": dense(0, -1, 0, mlp.head),
            "critic_head": dense(-1, -1, mlp.value_column, 1),
            "log_std": packed[0, self.log_std_at + mlp.logits :][: mlp.continuous],
        }
