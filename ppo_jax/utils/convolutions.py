"""Keeps the gradient of a convolution fast on a CPU.

XLA's CPU compiler has a fast convolution for one order of axes, and puts convolutions into that order
only outside loops. A gradient's are in other orders and inside the training loop, where they fall back to
code that is some 20 times slower. Reordering them in the jaxpr also serves the encoders of users.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from ppo_jax.utils.jaxprs import Equation, walk


def with_channels_last(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the same function of arrays, with the axes of its convolutions in XLA's preferred order."""

    def reordered(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), walk(closed, jax.tree.leaves(args), _apply))

    return reordered


def _apply(eqn: Equation, operands: list[Any]) -> Any:
    bind = _convolve if eqn.primitive is lax.conv_general_dilated_p else eqn.primitive.bind
    results = bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _convolve(x: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any) -> jax.Array:
    (batch, channels, *space), (outputs, inputs, *window), result = dimension_numbers
    operands = x.transpose(batch, *space, channels), kernel.transpose(*window, inputs, outputs)
    last = x.ndim - 1
    image = (0, last, *range(1, last))
    order = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    # Without the barriers XLA may fold the transposes back in.
    y = lax.conv_general_dilated_p.bind(
        *lax.optimization_barrier(operands), dimension_numbers=order, **params
    )
    return lax.optimization_barrier(y).transpose(np.argsort([result[0], *result[2:], result[1]]))
