"""Computes the MLP inside a kernel. A layer's output is a list of chunks, as Triton cannot slice.

Sums are float32, and each product's operands have a format that cannot overflow:
- Forward from tanh, which is bounded: float16.
- Forward from observations or another activation, which are not: each operand as the sum of two bfloat16.
- Backward: bfloat16. It has float32's range, so gradients need no scaling.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.ops import Slice, block_index, dot, total
from ppo_jax.backends.pallas.tuning import Tuning

Operand = tuple[jax.Array, ...]  # float16 alone, or a bfloat16 and the bfloat16 of what that leaves out


class Chunk(NamedTuple):
    """Some columns of a layer's input, `[rows, size]`."""

    operand: Operand
    derivative: jax.Array | None = None  # of the activation, where its output does not determine that


class Packed(NamedTuple):
    """Packed parameters, as a kernel is given them. Arrays are `[bodies, layout.size]`."""

    exact: Any
    rounded: tuple[Any, ...] = ()  # see `round_weights`; without them, each program rounds for itself

    @classmethod
    def of(cls, exact: jax.Array, tuning: Tuning) -> "Packed":
        """Adds the rounded copies in the streamed form, where many programs each read every weight."""
        return cls(exact, round_weights(exact) if tuning.streamed else ())


def round_weights(w: jax.Array) -> tuple[jax.Array, ...]:
    """Returns weights as float16, and then as two bfloat16."""
    return (*_operand(w, bounded=True), *_operand(w, bounded=False))


def write_weights(refs: Packed, place: tuple[Any, ...], w: jax.Array) -> None:
    """Stores some parameters inside a kernel, with their rounded copies if there are any."""
    refs.exact[place] = w
    for ref, rounded in zip(refs.rounded, round_weights(w), strict=False):
        ref[place] = rounded


def for_backward(x: Chunk) -> jax.Array:
    """Returns a chunk as one bfloat16."""
    high = x.operand[0]
    return high if high.dtype == jnp.bfloat16 else high.astype(jnp.float32).astype(jnp.bfloat16)


def block_offsets(layout: Layout, layer: int, rows: Slice, columns: Slice) -> jax.Array:
    """Returns where each element of a block of weights lies in the packed vector."""
    row, column = block_index(rows, columns)
    return layout.weights_at[layer] + row * layout.widths[layer + 1] + column


class Network:
    """One body and its head, read from row `body` of `refs`. Make it outside any loop."""

    def __init__(self, refs: Packed, body: Any, layout: Layout, tuning: Tuning, interpret: bool) -> None:
        self._refs, self._body, self._layout, self._interpret = refs, body, layout, interpret
        self._activation = layout.mlp.activation
        self._held: dict[tuple[int, Slice, Slice], tuple[Operand, jax.Array]] = {}
        if not tuning.streamed:
            self._held = {block: self._weights(*block) for block in _blocks(layout)}

    def vector(self, start: int, size: int) -> jax.Array:
        """Returns `[1, size]` of the packed vector."""
        return self._refs.exact[self._body, pl.ds(start, size)][None]

    def forward(self, features: list[jax.Array]) -> tuple[jax.Array, list[list[Chunk]]]:
        """Returns the head's outputs for the chunks of some rows' features, and each layer's input."""
        _, *hidden, (head,) = self._layout.slices
        inputs = [[Chunk(_operand(x, bounded=False)) for x in features]]
        for layer, slices in enumerate(hidden):
            inputs.append([self._activate(self._dense(layer, inputs[layer], part)) for part in slices])
        return self._dense(len(hidden), inputs[-1], head), inputs

    def backward(self, grad: jax.Array, inputs: list[list[Chunk]]) -> Iterator[tuple[int, Slice, jax.Array]]:
        """Yields the loss's gradient in each chunk of each layer's sums, from that in the head's outputs."""
        slices = self._layout.slices
        deltas = [grad.astype(jnp.bfloat16)]
        yield self._layout.layers - 1, slices[-1][0], deltas[0]
        for layer in range(self._layout.layers - 1, 0, -1):
            above, deltas = list(zip(deltas, slices[layer + 1], strict=True)), []
            for x, rows in zip(inputs[layer], slices[layer], strict=True):
                back = total(dot(d, self._weights(layer, rows, part)[1], (1, 1)) for d, part in above)
                deltas.append(self._through_activation(back, x).astype(jnp.bfloat16))
                yield layer - 1, rows, deltas[-1]

    def _weights(self, layer: int, rows: Slice, columns: Slice) -> tuple[Operand, jax.Array]:
        """Returns a block of weights for the forward pass and for the backward pass."""
        if (layer, rows, columns) in self._held:
            return self._held[layer, rows, columns]
        place, (exact, rounded) = (self._body, block_offsets(self._layout, layer, rows, columns)), self._refs
        half, high, low = (ref[place] for ref in rounded) if rounded else round_weights(exact[place])
        return (half,) if self._activation == "tanh" and layer > 0 else (high, low), high

    def _dense(self, layer: int, inputs: list[Chunk], columns: Slice) -> jax.Array:
        products = (
            product
            for x, rows in zip(inputs, self._layout.slices[layer], strict=True)
            for product in _products(x.operand, self._weights(layer, rows, columns)[0])
        )
        return total(products) + self.vector(self._layout.bias_at[layer] + columns[0], columns[1])

    def _activate(self, z: jax.Array) -> Chunk:
        if self._activation == "tanh":
            return Chunk(_operand(triton.tanh(z, self._interpret), bounded=True))
        if self._activation == "swish":
            gate = lax.logistic(z)
            derivative = gate + z * gate * (1 - gate)
            return Chunk(_operand(z * gate, bounded=False), derivative.astype(jnp.float16))
        # Triton's `maximum` would turn a NaN into 0, and so hide it.
        negative = jnp.exp(z) - 1 if self._activation == "elu" else 0.0
        return Chunk(_operand(jnp.where(z < 0, negative, z), bounded=False))

    def _through_activation(self, grad: jax.Array, output: Chunk) -> jax.Array:
        """Returns the gradient in an activation's input, from that in its output."""
        if output.derivative is not None:
            return grad * output.derivative.astype(jnp.float32)
        h = output.operand[0].astype(jnp.float32)
        if self._activation == "tanh":
            return grad * (1 - h * h)
        return jnp.where(h > 0, grad, grad * (h + 1) if self._activation == "elu" else 0.0)


def _blocks(layout: Layout) -> list[tuple[int, Slice, Slice]]:
    """Returns the layer, rows and columns of every block of weights."""
    return [
        (layer, rows, columns)
        for layer in range(layout.layers)
        for rows in layout.slices[layer]
        for columns in layout.slices[layer + 1]
    ]


def _operand(x: jax.Array, bounded: bool) -> Operand:
    if bounded:
        return (x.astype(jnp.float16),)
    # Rounded by its bits, because a compiler may drop a cast to bfloat16 and back.
    high = lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + 0x8000) & -0x10000, jnp.float32)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def _products(x: Operand, w: Operand) -> list[jax.Array]:
    return [dot(x[0], w[0])] if len(x) == 1 else [dot(x[1], w[0]), dot(x[0], w[1]), dot(x[0], w[0])]
