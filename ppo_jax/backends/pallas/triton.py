"""Every use of Pallas's Triton back end, which is deprecated and gone from jax 0.12.2."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas.tuning import Tuning

_MODULE = "jax.experimental.pallas.triton"


def is_available() -> bool:
    """Returns whether this jax can compile the kernels for a GPU. Interpreting them needs no back end."""
    return importlib.util.find_spec(_MODULE) is not None


def _back_end() -> Any:
    # It warns when a program is lowered, long after any `catch_warnings` here would have ended.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    return importlib.import_module(_MODULE)


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    outputs: Any,
    tuning: Tuning,
    interpret: bool,
    *,
    in_place: Mapping[int, int] = {},
) -> Callable[..., Any]:
    """Returns `kernel` as a function of arrays. Each program of the grid sees all of every array.

    Args:
        in_place: For each input that an output overwrites, their positions among the flattened arrays.
    """
    if interpret:
        return pl.pallas_call(kernel, outputs, grid=grid, input_output_aliases=in_place, interpret=True)
    options = _back_end().CompilerParams(num_warps=tuning.warps, num_stages=tuning.stages)
    return pl.pallas_call(kernel, outputs, grid=grid, input_output_aliases=in_place, compiler_params=options)


def load(ref: Any, index: tuple[jax.Array, ...], interpret: bool) -> jax.Array:
    """Returns `ref[index]`, with 0 wherever the index is outside the array."""
    inside = _is_inside(ref, index)
    if interpret:
        return jnp.where(inside, ref[index], jnp.zeros((), ref.dtype))
    return _back_end().load(ref.at[index], mask=inside, other=jnp.zeros((), ref.dtype))


def store(ref: Any, index: tuple[jax.Array, ...], x: jax.Array, interpret: bool) -> None:
    """Sets `ref[index] = x`, except where the index is outside the array."""
    inside = _is_inside(ref, index)
    if interpret:  # jax drops a write past the end, but wraps a negative index around
        ref[jnp.where(inside, index[0], ref.shape[0]), *index[1:]] = x
    else:
        _back_end().store(ref.at[index], x, mask=inside)


def _is_inside(ref: Any, index: tuple[jax.Array, ...]) -> jax.Array:
    axes = ((i >= 0) & (i < size) for i, size in zip(index, ref.shape, strict=True))
    return functools.reduce(jnp.logical_and, axes)


def tanh(x: jax.Array, interpret: bool) -> jax.Array:
    """Returns tanh. On a GPU it is one instruction, as exact as the float16 that its result is rounded to."""
    return jnp.tanh(x) if interpret else _back_end().approx_tanh(x)
