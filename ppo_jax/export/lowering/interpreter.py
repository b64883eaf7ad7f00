"""Walks a jaxpr and adds it to a graph: it inlines calls, unrolls scans and folds constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from ppo_jax.export.lowering.graph import Graph, Unsupported, Value, constant_array, is_static
from ppo_jax.export.lowering.rules import BUILT_IN, REGISTERED, apply_registered
from ppo_jax.export.lowering.rules.math import select
from ppo_jax.export.lowering.rules.shape import stack, unstack
from ppo_jax.utils.jaxprs import Equation, unroll_scan, walk

MAX_SCAN_LENGTH = 128
DTYPES = ("float32", "int32", "int64", "int16", "int8", "uint32", "uint16", "uint8", "bool")

# Primitives that only wrap another jaxpr, and the parameter that holds it.
CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
# Their rules fold constants without compiling anything, and keep a broadcast small.
_SELF_FOLDING = {
    "broadcast_in_dim",
    "concatenate",
    "iota",
    "reshape",
    "squeeze",
    "stop_gradient",
    "transpose",
}


@dataclass(frozen=True)
class Unexportable:
    """Stands in for a value with no ONNX form. It is an error only if an output needs it."""

    message: str


Result = Value | Unexportable


def interpret(g: Graph, closed: Any, args: Sequence[Result]) -> list[Result]:
    """Adds a jaxpr, closed or not, to the graph. Returns its results for these arguments."""

    def lower(eqn: Equation, operands: list[Result]) -> Sequence[Result]:
        try:
            return _lower_equation(g, eqn, operands)
        except Unsupported as detail:
            return [_unexportable(eqn, str(detail))] * len(eqn.outvars)

    return walk(closed, args, lower, partial(_constant, g))


def _unexportable(eqn: Equation, detail: str) -> Unexportable:
    name = eqn.primitive.name
    if name.startswith("random_"):
        detail = "(only the action may be random)"
    usage = f"'{name}' {detail}".rstrip()
    return Unexportable(
        f"The policy uses the jax primitive {usage}, which cannot be exported to ONNX. "
        f"Write the network without it, or add a rule with pj.register_onnx_rule('{name}', rule)."
    )


def _constant(g: Graph, data: Any, aval: Any) -> Result:
    if not isinstance(aval.dtype, np.dtype):
        return Unexportable(
            f"The policy holds a constant of type {aval.dtype}, which cannot be exported to ONNX."
        )
    return g.constant(data, aval.dtype)


def _lower_equation(g: Graph, eqn: Equation, args: list[Result]) -> Sequence[Result]:
    """Adds one equation to the graph, or raises `Unsupported`. A user's rule comes before a built-in one."""
    name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if not all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in avals) and name not in CALLS:
        raise Unsupported("" if name not in BUILT_IN else "on random keys")
    if name not in REGISTERED:
        if name in CALLS:
            return interpret(g, eqn.params[CALLS[name]], args)
        if name == "scan":
            return _lower_scan(g, eqn, args)
        if name == "cond":
            return _lower_cond(g, eqn, args)

    expected = [Value(aval.shape, aval.dtype) for aval in avals]
    if all(out.empty for out in expected):  # empty arrays have no node; this also skips debug prints
        return expected
    inputs = [x for x in args if isinstance(x, Value)]
    if len(inputs) < len(args):
        return [_first_unexportable(args)] * len(avals)
    if (folded := _fold_constants(g, eqn, inputs, expected)) is not None:
        return folded
    if name in REGISTERED:
        return apply_registered(g, name, inputs, eqn.params, expected)
    if name not in BUILT_IN:
        raise Unsupported("")
    for x in (*expected, *(x for x in inputs if x.array is None)):
        is_stored_float16 = x.dtype == np.float16 and x in inputs and x.node is None
        if x.dtype.name not in DTYPES and not (is_stored_float16 and name == "convert_element_type"):
            raise Unsupported(f"on {x.dtype}")

    returned = BUILT_IN[name](g, expected[0], *inputs, **eqn.params)
    results = returned if isinstance(returned, list) else [returned]
    if [(x.shape, x.dtype) for x in results] != [(out.shape, out.dtype) for out in expected]:
        raise Unsupported(f"with the parameters {eqn.params}")
    return results


def _first_unexportable(results: Sequence[Result]) -> Unexportable:
    return next(x for x in results if isinstance(x, Unexportable))


def _fold_constants(
    g: Graph, eqn: Equation, inputs: list[Value], expected: list[Value]
) -> list[Value] | None:
    """Evaluates an equation on constants with jax, whether or not it has a rule. Otherwise returns None."""
    name = eqn.primitive.name
    if name in _SELF_FOLDING or eqn.effects or "callback" in name or any(jaxprs_in_params(eqn.params)):
        return None
    arrays = [constant_array(x) for x in inputs]
    if not inputs or any(array is None for array in arrays) or not all(is_static(*x.shape) for x in expected):
        return None
    if name == "convert_element_type" and inputs[0].dtype == expected[0].dtype:
        return inputs
    with jax.ensure_compile_time_eval():
        results = eqn.primitive.bind(*arrays, **eqn.params)
    return [g.constant(x) for x in (results if eqn.primitive.multiple_results else [results])]


def _lower_scan(g: Graph, eqn: Equation, args: list[Result]) -> list[Result]:
    length = eqn.params["length"]
    if not is_static(length) or length > MAX_SCAN_LENGTH:
        raise Unsupported(f"over {length} steps (it is unrolled, up to {MAX_SCAN_LENGTH})")

    def rows(x: Result) -> Sequence[Result]:
        return unstack(g, x, 0) if isinstance(x, Value) else [x] * length

    carry, outputs = unroll_scan(eqn, args, rows, partial(interpret, g))
    ys: list[Result] = []
    for var, parts in zip(eqn.outvars[len(carry) :], outputs, strict=True):
        out = Value(var.aval.shape, var.aval.dtype)
        values = [x for x in parts if isinstance(x, Value)]
        if out.empty:
            ys.append(out)
        elif len(values) == length:
            ys.append(stack(g, values, 0))
        else:
            ys.append(_first_unexportable(parts))
    return [*carry, *ys]


def _lower_cond(g: Graph, eqn: Equation, args: list[Result]) -> list[Result]:
    """Lowers a `cond` by running every branch, and selecting among their results by the index."""
    index, *operands = args
    branches = [interpret(g, branch, operands) for branch in eqn.params["branches"]]
    results: list[Result] = []
    for cases in zip(*branches, strict=True):
        values = [x for x in (index, *cases) if isinstance(x, Value)]
        if len(values) <= len(cases):
            results.append(_first_unexportable([index, *cases]))
        else:
            results.append(values[1] if values[1].empty else select(g, values[1], *values))
    return results
