"""The MLP inside a kernel. An activation is a list of chunks `[rows, size]`, as Triton cannot slice.

Sums are float32, and each product's operands have a format that cannot overflow:
- Forward from tanh, which is bounded: float16.
- Forward from observations or relu, which are not: each operand as the sum of two bfloat16.
- Backward: bfloat16. It has float32's range, so gradients need no scaling.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.tuning import Tuning

Ref = Any
Span = tuple[int, int]
Operand = tuple[jax.Array, ...]  # float16 alone, or a bfloat16 and the bfloat16 of what that leaves out


def dot(a: jax.Array, b: jax.Array, contract: tuple[int, int] = (1, 0)) -> jax.Array:
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a, b, dimensions, lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def repeat(count: int, step: Callable[[Any], Any]) -> Any:
    """The sum of `step(i)` over `count` passes."""
    if count == 1:
        return step(0)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(step, 0))
    return lax.fori_loop(0, count, lambda i, sums: jax.tree.map(operator.add, sums, step(i)), zeros)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _operand(x: jax.Array, bounded: bool) -> Operand:
    if bounded:
        return (x.astype(jnp.float16),)
    # Rounded by its bits, because a compiler may drop a cast to bfloat16 and back.
    high = lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + 0x8000) & -0x10000, jnp.float32)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def _products(x: Operand, w: Operand) -> list[jax.Array]:
    return [dot(x[0], w[0])] if len(x) == 1 else [dot(x[1], w[0]), dot(x[0], w[1]), dot(x[0], w[0])]


def for_backward(x: Operand) -> jax.Array:
    return x[0] if x[0].dtype == jnp.bfloat16 else x[0].astype(jnp.float32).astype(jnp.bfloat16)


def _rounded(w: jax.Array) -> tuple[jax.Array, ...]:
    """Weights as float16, and then as two bfloat16."""
    return (*_operand(w, bounded=True), *_operand(w, bounded=False))


class Packed(NamedTuple):
    """What a kernel is given of the parameters. Arrays are `[bodies, layout.size]`."""

    exact: Any
    rounded: tuple[Any, ...]  # only where streamed: too many programs would each round every weight

    @classmethod
    def of(cls, bodies: list[jax.Array], tuning: Tuning) -> "Packed":
        exact = jnp.stack(bodies)
        return cls(exact, _rounded(exact) if tuning.streamed else ())


class Network:
    """One body and its head, read from row `body` of `refs`. Make it outside a program's loop."""

    def __init__(self, refs: Packed, body: Any, layout: Layout, tuning: Tuning, interpret: bool) -> None:
        self._refs, self._body, self._layout, self._interpret = refs, body, layout, interpret
        self._tanh = layout.mlp.activation == "tanh"
        self._held: dict[tuple[int, Span, Span], tuple[Operand, jax.Array]] = {}
        if not tuning.streamed:
            self._held = {block: self._weights(*block) for block in blocks(layout)}

    def _bounded(self, layer: int) -> bool:
        return self._tanh and layer > 0

    def _weights(self, layer: int, rows: Span, columns: Span) -> tuple[Operand, jax.Array]:
        """A block of weights for the forward pass and for the backward pass."""
        if (layer, rows, columns) in self._held:
            return self._held[layer, rows, columns]
        place, (exact, rounded) = (self._body, block_offsets(self._layout, layer, rows, columns)), self._refs
        half, high, low = (ref[place] for ref in rounded) if rounded else _rounded(exact[place])
        return (half,) if self._bounded(layer) else (high, low), high

    def vector(self, start: int, size: int) -> jax.Array:
        """`[1, size]`."""
        return self._refs.exact[self._body, pl.ds(start, size)][None]

    def _dense(self, layer: int, inputs: list[Operand], columns: Span) -> jax.Array:
        products = (
            product
            for x, rows in zip(inputs, self._layout.spans[layer], strict=True)
            for product in _products(x, self._weights(layer, rows, columns)[0])
        )
        return _total(products) + self.vector(self._layout.bias_at[layer] + columns[0], columns[1])

    def _activate(self, z: jax.Array) -> Operand:
        # Triton's `maximum` would turn a NaN into 0, and so hide it.
        h = triton.tanh(z, self._interpret) if self._tanh else jnp.where(z < 0, 0.0, z)
        return _operand(h, self._tanh)

    def forward(self, features_ref: Ref, rows: Any) -> tuple[jax.Array, list[list[Operand]]]:
        """The head's outputs for `rows` of the features, and each layer's input."""
        first, *hidden, (head,) = self._layout.spans
        inputs = [[_operand(features_ref[rows, pl.ds(*span)], bounded=False) for span in first]]
        for layer, chunks in enumerate(hidden):
            inputs.append([self._activate(self._dense(layer, inputs[layer], span)) for span in chunks])
        return self._dense(len(hidden), inputs[-1], head), inputs

    def backward(
        self, slope: jax.Array, inputs: list[list[Operand]]
    ) -> Iterator[tuple[int, Span, jax.Array]]:
        """From the loss's slope in the head's outputs, its slope in each chunk of each layer's sums."""
        spans = self._layout.spans
        deltas = [slope.astype(jnp.bfloat16)]
        yield self._layout.layers - 1, spans[-1][0], deltas[0]
        for layer in range(self._layout.layers - 1, 0, -1):
            above, deltas = list(zip(deltas, spans[layer + 1], strict=True)), []
            for x, rows in zip(inputs[layer], spans[layer], strict=True):
                back = _total(dot(d, self._weights(layer, rows, span)[1], (1, 1)) for d, span in above)
                h = x[0].astype(jnp.float32)
                delta = back * (1 - h * h) if self._tanh else jnp.where(h > 0, back, 0.0)
                deltas.append(delta.astype(jnp.bfloat16))
                yield layer - 1, rows, deltas[-1]


def blocks(layout: Layout) -> list[tuple[int, Span, Span]]:
    """The layer, rows and columns of every block of weights."""
    return [
        (layer, rows, columns)
        for layer in range(layout.layers)
        for rows in layout.spans[layer]
        for columns in layout.spans[layer + 1]
    ]


def block_offsets(layout: Layout, layer: int, rows: Span, columns: Span) -> jax.Array:
    """Where each element of a block of weights lies in the packed vector."""
    shape, stride = (rows[1], columns[1]), layout.widths[layer + 1]
    corner = layout.weights_at[layer] + rows[0] * stride + columns[0]
    return corner + iota(shape, 0) * stride + iota(shape, 1)
