"""The small operations that all kernels are written with."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Ref = Any  # a kernel's view of an array in device memory
Slice = tuple[int, int]  # a start and a size


def dot(a: jax.Array, b: jax.Array, contract: tuple[int, int] = (1, 0)) -> jax.Array:
    """Returns the product of two matrices over the axes `contract`, summed in float32."""
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a, b, dimensions, lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Returns the sum of some arrays, without the 0 that `sum` starts from."""
    return functools.reduce(operator.add, terms)


def shapes_of(arrays: Any) -> Any:
    """Returns the shapes of a kernel's outputs, where they are like `arrays`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Returns each element's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def block_index(*slices: tuple[Any, int]) -> tuple[jax.Array, ...]:
    """Returns the index of a block, given its start and size along each axis."""
    shape = tuple(size for _, size in slices)
    return tuple(start + iota(shape, axis) for axis, (start, _) in enumerate(slices))


def vector_of(scalars: Sequence[Any], size: int) -> jax.Array:
    """Returns float32 `[size]` that begins with `scalars`, which Triton cannot stack, and ends in zeros."""
    vector = jnp.zeros(size, jnp.float32)
    for i, scalar in enumerate(scalars):
        vector = jnp.where(iota((size,), 0) == i, scalar, vector)
    return vector


def repeat(count: int, step: Callable[[Any], Any]) -> Any:
    """Returns the sum of `step(i)` over `count` passes."""
    if count == 1:
        return step(0)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(step, 0))
    return lax.fori_loop(0, count, lambda i, sums: jax.tree.map(operator.add, sums, step(i)), zeros)
