"""Joins the small arrays of an env step into one, so that a rollout stores them together.

On a GPU each array that a loop stores takes a launch, which costs more than moving a small array twice.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_MAX_ELEMENTS = 2**16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepBuffer:
    """A pytree whose small flags and 32-bit leaves lie end to end in a vector. A scan can stack it."""

    words: jax.Array  # uint32
    others: list[jax.Array | None]  # every leaf, with None for those in `words`
    shapes: tuple[tuple[tuple[int, ...], Any], ...] = field(metadata={"static": True})  # and dtypes
    structure: Any = field(metadata={"static": True})


def pack(tree: Any) -> StepBuffer:
    """Returns the same bits as a `StepBuffer`."""
    # Without the barrier XLA recomputes leaves for the buffer, and copies the env's state to do so.
    leaves, structure = jax.tree.flatten(lax.optimization_barrier(tree))
    words = [_as_words(x).ravel() for x in leaves if _is_packed(x)]
    return StepBuffer(
        jnp.concatenate([jnp.zeros(0, jnp.uint32), *words]),
        [None if _is_packed(x) else x for x in leaves],
        tuple((x.shape, x.dtype) for x in leaves),
        structure,
    )


def unpack(packed: StepBuffer) -> Any:
    """Undoes `pack`. Leading axes that were added since are kept."""
    leaves, end = [], 0
    for leaf, (shape, dtype) in zip(packed.others, packed.shapes, strict=True):
        if leaf is None:
            start, end = end, end + math.prod(shape)
            words = packed.words[..., start:end].reshape(*packed.words.shape[:-1], *shape)
            leaf = words != 0 if dtype == jnp.bool else lax.bitcast_convert_type(words, dtype)
        leaves.append(leaf)
    return packed.structure.unflatten(leaves)


def _is_packed(x: jax.Array) -> bool:
    return 0 < x.size <= _MAX_ELEMENTS and x.dtype in (jnp.int32, jnp.float32, jnp.bool)


def _as_words(x: jax.Array) -> jax.Array:
    return x.astype(jnp.uint32) if x.dtype == jnp.bool else lax.bitcast_convert_type(x, jnp.uint32)
