"""The rules that lower jax primitives to ONNX, both built-in and registered by users.

A built-in rule is `rule(graph, out, *inputs, **params)`, where `out` has the shape and dtype of the
primitive's first result. It returns a value or a list of them, and raises `Unsupported` where it cannot. A
user's rule gets a narrower view of the graph, which `register_onnx_rule` describes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.graph import OPSET, Graph, Node, Value, is_static, node_proto, type_of
from ppo_jax.export.lowering.rules import layers, math, shape

BUILT_IN = {**math.RULES, **shape.RULES, **layers.RULES}
REGISTERED: dict[str, Callable[..., Any]] = {}


def register_onnx_rule(primitive: str, rule: Callable[..., Any]) -> None:
    """Sets how to export the jax primitive of this name, in place of any earlier or built-in rule.

    `rule(op, *inputs, **params)` gets a tensor for each of the primitive's operands, and its parameters. It
    returns a tensor, or a sequence of them for a primitive with several results. A tensor has a numpy `dtype`
    and a `shape`, with None for an axis whose size is known only at run time.

    `op(op_type, *inputs, outputs=1, **attributes)` adds an operator of ONNX opset 15, and returns its output,
    or a tuple if `outputs` is above 1. An input is a tensor or a constant: numpy values keep their dtype, and
    Python floats and ints, alone or in lists, become float32 and int64.

        def cbrt(op, x, **params):
            return op("Mul", op("Sign", x), op("Pow", op("Abs", x), 1 / 3))

        pj.register_onnx_rule("cbrt", cbrt)
    """
    if not isinstance(primitive, str) or not callable(rule):
        raise UsageError(
            f"register_onnx_rule takes a primitive's name and a function, as in ('cbrt', rule), "
            f"but got ({primitive!r}, {rule!r})."
        )
    REGISTERED[primitive] = rule


class Tensor:
    """All that a user's rule sees of a value: its `shape` and `dtype`."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self.shape = tuple(int(dim) if is_static(dim) else None for dim in value.shape)
        self.dtype = value.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def apply_registered(
    g: Graph, primitive: str, inputs: Sequence[Value], params: dict[str, Any], expected: Sequence[Value]
) -> list[Value]:
    """Runs a user's rule, and checks its results against the shapes and dtypes that jax gives them."""

    def op(
        op_type: str, /, *operands: Any, outputs: int = 1, **attributes: Any
    ) -> Tensor | tuple[Tensor, ...]:
        values = [x._value if isinstance(x, Tensor) else _constant(g, x) for x in operands]
        results = _infer_outputs(op_type, values, attributes, outputs)
        g.append(op_type, values, results, attributes)
        return Tensor(results[0]) if outputs == 1 else tuple(map(Tensor, results))

    try:
        returned = REGISTERED[primitive](op, *map(Tensor, inputs), **params)
    except Exception as error:
        raise UsageError(
            f"The ONNX rule for '{primitive}' failed: {type(error).__name__}: {error}"
        ) from error
    tensors = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(tensors) != len(expected) or not all(map(_fits, tensors, expected)):
        raise UsageError(
            f"The ONNX rule for '{primitive}' returned {tensors}, "
            f"but must return {list(map(Tensor, expected))}."
        )
    results = []
    for tensor, out in zip(tensors, expected, strict=True):
        x = tensor._value
        if x.shape != out.shape:  # ONNX could not work out every axis; jax knows them
            source, x = x, Value(out.shape, x.dtype)
            g.append("Identity", [source], [x], {})
        results.append(g.cast(x, out.dtype))
    return results


def _constant(g: Graph, data: Any) -> Value:
    python_floats = not hasattr(data, "dtype") and np.asarray(data).dtype.kind == "f"
    return g.constant(data, np.float32 if python_floats else None)


def _infer_outputs(op_type: str, inputs: list[Value], attributes: dict[str, Any], count: int) -> list[Value]:
    """Has ONNX check a node, and returns values with the shapes and dtypes of its outputs."""
    node = Node(op_type, tuple(inputs), attributes, [Value((), np.dtype(bool)) for _ in range(count)])
    names = {x: f"tensor_{index}" for index, x in enumerate([*inputs, *node.outputs])}
    types = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(op_type, OPSET),
        node_proto(node, names),
        {names[x]: type_of(x) for x in inputs},
        {names[x]: onnx.numpy_helper.from_array(x.array) for x in inputs if x.array is not None},
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    symbols = {str(dim): dim for x in inputs for dim in x.shape}
    results = []
    for output in node.outputs:
        tensor = types[names[output]].tensor_type
        if not tensor.HasField("shape"):
            raise ValueError(f"ONNX cannot tell the rank of this {op_type}; give it a constant shape or axes")
        shape = (
            d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param) for d in tensor.shape.dim
        )
        results.append(Value(tuple(shape), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)))
    return results


def _fits(tensor: Any, out: Value) -> bool:
    if not isinstance(tensor, Tensor) or len(tensor.shape) != out.ndim:
        return False
    is_index = tensor.dtype == np.int64 and out.dtype == np.int32  # ONNX counts in int64, jax in int32
    dims = zip(tensor._value.shape, out.shape, strict=True)
    return (is_index or tensor.dtype == out.dtype) and all(
        actual is None or actual == dim for actual, dim in dims
    )
