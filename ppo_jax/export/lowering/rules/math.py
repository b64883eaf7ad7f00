"""The rules for elementwise primitives and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from ppo_jax.export.lowering.graph import Dim, Graph, Unsupported, Value, is_always, unexpanded


def widen(g: Graph, x: Value) -> Value:
    """Widens bools and short or unsigned integers, since runtimes have few kernels for them."""
    if x.dtype == np.uint32:
        return g.cast(x, np.int64)
    return g.cast(x, np.int32) if x.dtype.itemsize < 4 else x


def where(g: Graph, condition: Value, x: Value, y: Value) -> Value:
    return g.cast(g.map("Where", condition, widen(g, x), widen(g, y)), x.dtype, exact=True)


def equal(g: Graph, x: Value, y: Value | float) -> Value:
    return g.map("Equal", x, y, dtype=bool)


def _arithmetic(op: str, g: Graph, out: Value, *inputs: Value, **_: Any) -> Value:
    # A product may ask for a result that is wider than its operands.
    operands = [widen(g, g.cast(x, out.dtype)) for x in inputs]
    neutral = {"Add": 0, "Mul": 1, "Max": -np.inf, "Min": np.inf}.get(op)
    for x, y in (operands, operands[::-1]) if neutral is not None else ():
        if is_always(y, neutral):  # type: ignore[arg-type]
            return g.cast(g.expand(x, out.shape), out.dtype)
        if op == "Max" and out.dtype.kind == "f" and is_always(y, 0):
            return g.expand(g.map("Relu", x), out.shape)
    return g.cast(g.map(op, *operands), out.dtype)


def _compare(op: str, g: Graph, out: Value, x: Value, y: Value) -> Value:
    return g.map(op, widen(g, x), widen(g, y), dtype=bool)


def _logical(op: str, g: Graph, out: Value, *inputs: Value) -> Value:
    if out.dtype != bool:
        raise Unsupported(f"on the bits of {out.dtype}")
    return g.map(op, *inputs)


def _divide(remainder: bool, g: Graph, out: Value, x: Value, y: Value) -> Value:
    divide = partial(g.map, "Mod", fmod=1) if remainder else partial(g.map, "Div")
    x, y = widen(g, x), widen(g, y)
    divisor = unexpanded(y).array
    if out.dtype.kind == "f" or (divisor is not None and divisor.all()):
        return g.cast(divide(x, y), out.dtype)
    # A runtime stops at an integer division by zero, even in a branch that is not selected. XLA goes on.
    zero = equal(g, y, 0)
    result = divide(x, g.map("Where", zero, 1, y))
    return g.cast(g.map("Where", zero, x if remainder else -1, result), out.dtype)


def _integer_pow(g: Graph, out: Value, x: Value, *, y: int) -> Value:
    if y == 0:
        return g.full(out.shape, 1, out.dtype)
    result = x = widen(g, x)
    # Square and multiply.
    for bit in f"{abs(y):b}"[1:]:
        result = g.map("Mul", result, result)
        if bit == "1":
            result = g.map("Mul", result, x)
    return g.cast(g.map("Reciprocal", result) if y < 0 else result, out.dtype)


def _log1p(g: Graph, out: Value, x: Value, **_: Any) -> Value:
    # 1 + x rounds a small x away, and softplus would reach 0. At the switch both forms are good to 1e-5 of x.
    near_zero = g.map("Div", x, g.map("Add", g.map("Mul", x, 0.5), 1))
    small = g.map("Less", g.map("Abs", x), 0.008, dtype=bool)
    return where(g, small, near_zero, g.map("Log", g.map("Add", x, 1)))


def _expm1(g: Graph, out: Value, x: Value, **_: Any) -> Value:
    # exp(x) - 1 = tanh(x / 2) (exp(x) + 1), in which nothing cancels near zero.
    return g.map("Mul", g.map("Tanh", g.map("Mul", x, 0.5)), g.map("Add", g.map("Exp", x), 1))


def _round(g: Graph, out: Value, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    to_even = g.map("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return to_even
    tie = equal(g, g.map("Abs", g.map("Sub", x, to_even)), 0.5)
    return where(g, tie, g.map("Add", x, g.map("Mul", g.map("Sign", x), 0.5)), to_even)


def _clamp(g: Graph, out: Value, low: Value, x: Value, high: Value) -> Value:
    return g.cast(g.map("Min", g.map("Max", widen(g, x), widen(g, low)), widen(g, high)), out.dtype)


def select(g: Graph, out: Value, which: Value, *cases: Value) -> Value:
    """Returns, for each element, the one of `cases` that `which` indexes, as `lax.select_n` does."""
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = which if which.dtype == bool else equal(g, widen(g, which), index)
        result = where(g, chosen, case, result)
    return result


def _convert(g: Graph, out: Value, x: Value, **_: Any) -> Value:
    if x.dtype.kind == "f" and out.dtype.kind in "iu" and out.dtype.itemsize < 4:
        limits = np.iinfo(out.dtype)  # XLA saturates, where ONNX leaves the result undefined
        x = g.map("Min", g.map("Max", x, limits.min), limits.max)
    return g.cast(x, out.dtype)


def _dim_as_value(g: Graph, out: Value, *, dim: Dim) -> Value:
    return g.cast(g.reshape(g.dim(dim), ()), out.dtype, exact=True)


def _add_reduction(g: Graph, op: str, inputs: list[Value], over: Sequence[int], **attrs: Any) -> Value:
    """Adds a reduction, with its `keepdims` form as an alias, since jax restores the axes separately."""
    shape = inputs[0].shape
    kept = tuple(1 if axis in over else dim for axis, dim in enumerate(shape))
    dropped = tuple(dim for axis, dim in enumerate(shape) if axis not in over)
    result = g.op(op, inputs, dropped, keepdims=0, **attrs)
    result.alias = g.op(op, inputs, kept, keepdims=1, **attrs)
    return result


def _reduce(op: str, identity: int | None, g: Graph, out: Value, x: Value, *, axes: Any, **_: Any) -> Value:
    axes = [int(axis) for axis in axes]
    if x.empty and identity is not None:
        return g.full(out.shape, identity, out.dtype)
    if all(x.shape[axis] == 1 for axis in axes):
        return g.reshape(x, out.shape)
    if op == "ReduceSum":  # the only one that takes its axes as an input at this opset
        return g.cast(_add_reduction(g, op, [widen(g, x), g.ints(axes)], axes), out.dtype)
    return g.cast(_add_reduction(g, op, [widen(g, x)], axes, axes=axes), out.dtype)


def _reduce_logical(op: str, identity: int, g: Graph, out: Value, x: Value, **params: Any) -> Value:
    if out.dtype != bool:
        raise Unsupported(f"on the bits of {out.dtype}")
    return _reduce(op, identity, g, out, x, **params)


def _arg_reduce(op: str, g: Graph, out: Value, x: Value, *, axes: Sequence[int], **_: Any) -> Value:
    # Like jax, ONNX takes the first of equal elements by default.
    index = _add_reduction(g, op, [widen(g, x)], axes, dtype=np.int64, axis=int(axes[0]))
    return g.cast(index, out.dtype, exact=out.dtype.itemsize >= 4)


def _top_k(g: Graph, out: Value, x: Value, *, k: int, axis: int = -1, **_: Any) -> list[Value]:
    # Like jax, ONNX puts the first of equal elements first.
    x = widen(g, x)
    values, indices = Value(out.shape, x.dtype), Value(out.shape, np.dtype(np.int64))
    g.append("TopK", [x, g.ints([k])], [values, indices], {"axis": axis})
    return [g.cast(values, out.dtype, exact=True), g.cast(indices, np.int32, exact=True)]


def _cumsum(g: Graph, out: Value, x: Value, *, axis: int, reverse: bool) -> Value:
    return g.cast(g.op("CumSum", [widen(g, x), g.ints(axis)], x.shape, reverse=int(reverse)), out.dtype)


# ONNX has an operator of the same name, capitalized, for each of these.
_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min mul neg pow "
    "sign sin sinh sqrt sub tan tanh"
)

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_arithmetic, name.capitalize()) for name in _SAME_NAME.split()},
    **{name: partial(_logical, name.capitalize()) for name in ("and", "not", "or", "xor")},
    "add_any": partial(_arithmetic, "Add"),
    "argmax": partial(_arg_reduce, "ArgMax"),
    "argmin": partial(_arg_reduce, "ArgMin"),
    "clamp": _clamp,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dim_as_value": _dim_as_value,
    "div": partial(_divide, False),
    "eq": partial(_compare, "Equal"),
    "erfc": lambda g, out, x, **_: g.map("Sub", 1, g.map("Erf", x)),
    "exp2": lambda g, out, x, **_: g.map("Exp", g.map("Mul", x, math.log(2))),
    "expm1": _expm1,
    "ge": partial(_compare, "GreaterOrEqual"),
    "gt": partial(_compare, "Greater"),
    "integer_pow": _integer_pow,
    "is_finite": lambda g, out, x: g.map("Less", g.map("Abs", x), np.inf, dtype=bool),
    "le": partial(_compare, "LessOrEqual"),
    "log1p": _log1p,
    "log2": lambda g, out, x, **_: g.map("Div", g.map("Log", x), math.log(2)),
    "logistic": partial(_arithmetic, "Sigmoid"),
    "lt": partial(_compare, "Less"),
    "ne": lambda g, out, x, y: g.map("Not", _compare("Equal", g, out, x, y)),
    "one_minus_square": lambda g, out, x, **_: g.map("Mul", g.map("Add", 1, x), g.map("Sub", 1, x)),
    "reduce_and": partial(_reduce_logical, "ReduceMin", 1),
    "reduce_max": partial(_reduce, "ReduceMax", None),
    "reduce_min": partial(_reduce, "ReduceMin", None),
    "reduce_or": partial(_reduce_logical, "ReduceMax", 0),
    "reduce_prod": partial(_reduce, "ReduceProd", 1),
    "reduce_sum": partial(_reduce, "ReduceSum", 0),
    "rem": partial(_divide, True),
    "round": _round,
    "rsqrt": lambda g, out, x, **_: g.map("Reciprocal", g.map("Sqrt", x)),
    "select_n": select,
    "square": partial(_integer_pow, y=2),
    "top_k": _top_k,
}
