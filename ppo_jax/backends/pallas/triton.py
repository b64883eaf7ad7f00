"""Every use of Pallas's Triton back end, which is deprecated, and gone from jax 0.12.2 on."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas.tuning import Tuning

_MODULE = "jax.experimental.pallas.triton"


def is_available() -> bool:
    """Whether this jax can compile the kernels for a GPU. Interpreting them needs no back end."""
    return importlib.util.find_spec(_MODULE) is not None


def _back_end() -> Any:
    # It warns when a program is lowered, long after any `catch_warnings` here would have ended.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    return importlib.import_module(_MODULE)


def launch(
    kernel: Callable[..., None], grid: tuple[int, ...], outputs: Any, tuning: Tuning, interpret: bool
) -> Callable[..., Any]:
    """`kernel` as a function of arrays. Each program of the grid sees all of every array."""
    if interpret:
        return pl.pallas_call(kernel, outputs, grid=grid, interpret=True)
    options = _back_end().CompilerParams(num_warps=tuning.warps, num_stages=tuning.stages)
    return pl.pallas_call(kernel, outputs, grid=grid, compiler_params=options)


def tanh(x: jax.Array, interpret: bool) -> jax.Array:
    """On a GPU one instruction, which is as exact as the float16 that its result is rounded to."""
    return jnp.tanh(x) if interpret else _back_end().approx_tanh(x)
