"""Lowers the hash behind jax's random numbers to a native kernel, which gives the same bits.

On a CPU jax lowers it to a loop that passes over its arrays five times. That took a tenth of an iteration.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from ppo_jax.backends.native.build import Library


def lowering_rule(library: Library) -> tuple[Any, Any]:
    """Returns the primitive and its rule."""

    def threefry(*keys_and_counters: jax.Array) -> Any:
        words = jnp.broadcast_arrays(*keys_and_counters)
        result = jax.ShapeDtypeStruct(words[0].shape, jnp.uint32)
        return jax.ffi.ffi_call(library.target("threefry"), (result, result))(*words)

    return threefry2x32_p, mlir.lower_fun(threefry, multiple_results=True)
