"""Measures how far float32 rounding can move a jax function's outputs, by Monte Carlo arithmetic.

It evaluates the function's jaxpr one primitive at a time, and adds random errors of the size that another
runtime's rounding could make. The difference from one float64 evaluation would not do: that is a single
sample of the error, and for any one element it may be near 0 by chance.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ppo_jax.export.lowering.interpreter import CALLS
from ppo_jax.utils.jaxprs import Equation, unroll_scan, walk

SAMPLES = 32
# The largest error added to one operation, relative to its result: 4 times the most that rounding does. Two
# runtimes each make their own errors, and the samples must span the worst of many thousands of elements.
_MAX_ERROR = 4 * 2.0**-24

_ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "sqrt", "square", "integer_pow", "reduce_prod"}
_SUMS = {"dot_general", "conv_general_dilated", "reduce_sum", "reduce_window_sum", "cumsum"}
# Runtimes approximate these functions, so they err more than arithmetic does.
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log2", "pow", "rsqrt", "erf"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
}
_OFFSET_FUNCTIONS = {"logistic", "erfc", "log1p"}  # their error stays that of a number near 1, even near 0
_FUNCTION_FACTOR = 3


def rounded_outputs(fn: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """Yields `SAMPLES` results of `fn(*args)` as numpy arrays, each with other rounding errors.

    Nothing is traced or computed until the first is asked for. The samples are the same at every call.
    """
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    rng = np.random.default_rng(0)
    for _ in range(SAMPLES):
        # Both settings hold for this thread alone, and end before the caller's code runs again.
        with jax.default_device(jax.local_devices(backend="cpu")[0]), np.errstate(all="ignore"):
            results = _evaluate(jaxpr, [np.asarray(x) for x in jax.tree.leaves(args)], rng)
        yield jax.tree.unflatten(jax.tree.structure(shapes), [np.asarray(x) for x in results])


def _evaluate(closed: Any, args: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """Returns the results of a jaxpr, closed or not, with random errors added to each operation."""
    return walk(closed, args, partial(_evaluate_equation, rng=rng), _constant)


def _constant(data: Any, aval: Any) -> Any:
    return np.asarray(data, aval.dtype) if isinstance(aval.dtype, np.dtype) else data  # else a random key


def _evaluate_equation(eqn: Equation, args: list[Any], rng: np.random.Generator) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in CALLS:
        return _evaluate(eqn.params[CALLS[name]], args, rng)
    if name == "cond":
        return _evaluate(eqn.params["branches"][int(args[0])], args[1:], rng)
    if name == "scan" and eqn.params["length"]:
        carry, outputs = unroll_scan(eqn, args, np.asarray, partial(_evaluate, rng=rng))
        return [*carry, *map(np.stack, outputs)]
    result = eqn.primitive.bind(*args, **eqn.params)
    if eqn.primitive.multiple_results:
        return result
    if result.dtype != np.float32 or not result.size:
        return [result]
    result = np.asarray(result)
    if (scale := _error_scale(eqn, args, result)) is None:
        return [result]
    errors = _MAX_ERROR * scale * (2 * rng.random(result.shape, np.float32) - 1)
    return [np.where(np.isfinite(errors), result + errors, result).astype(np.float32)]


def _error_scale(eqn: Equation, args: list[Any], result: np.ndarray) -> np.ndarray | None:
    """Returns what the rounding error of each element of a result is relative to, or None if it has none."""
    name = eqn.primitive.name
    if name in _FUNCTIONS:
        return _FUNCTION_FACTOR * np.abs(result)
    if name in _OFFSET_FUNCTIONS:
        return np.maximum(_FUNCTION_FACTOR * np.abs(result), 1)
    if name in _ARITHMETIC:
        return np.where(_has_few_digits(result), 0, np.abs(result))
    if name in _SUMS:
        # Each partial sum is rounded, in an order that the runtime picks. Partial sums are about as large as
        # the result or, where terms cancel, as the terms' norm.
        squares = np.asarray(eqn.primitive.bind(*map(np.square, args), **eqn.params))
        scale = np.hypot(result, np.sqrt(squares)) * max(math.sqrt(_count_terms(eqn)) / 2, 1)
        return np.where(_has_few_digits(result) & _has_few_digits(squares), 0, scale)
    return None


def _has_few_digits(x: np.ndarray) -> np.ndarray:
    """Returns where the last 12 bits of float32 numbers are 0, which shows that they were not rounded.

    An error added to an exact count or index would cross a `floor` or an `==`, and excuse any model.
    """
    return x.view(np.uint32) & 0xFFF == 0


def _count_terms(eqn: Equation) -> int:
    """Returns how many terms add up to one element of the result of a primitive in `_SUMS`."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[-1].aval.shape
    if name == "conv_general_dilated":
        axes = params["dimension_numbers"].rhs_spec[1:]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][1]
    elif name == "reduce_window_sum":
        return math.prod(params["window_dimensions"])
    else:
        axes = [params["axis"]] if name == "cumsum" else params["axes"]
    return math.prod(shape[axis] for axis in axes)
