"""Translates an ONNX model into a `Program` for a batch of one."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ppo_jax.export.lowering.graph import OPSET
from ppo_jax.export.source.layout import lay_out
from ppo_jax.export.source.operators import RULES, VIEWS
from ppo_jax.export.source.program import Array, Field, Program, Untranslatable
from ppo_jax.export.source.tensors import Builder, Tensor, constant, row_major

# Source code has no random generator. Each of these operators becomes an input, which the caller fills.
RANDOM_INPUTS = {"RandomUniformLike": "random_uniform", "RandomNormalLike": "random_normal"}


def translate(model: bytes, critic_apart: bool = False) -> Program:
    """Returns the program of a model of the default profile, or raises `Untranslatable`.

    Args:
        critic_apart: Whether what only the output `value` needs is to be a routine of its own.
    """
    graph, builder = onnx.load_from_string(model).graph, Builder()
    tensors = {x.name: constant(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
    uses = Counter([*(name for node in graph.node for name in node.input), *(x.name for x in graph.output)])
    inputs: dict[str, Field] = {}

    def add_input(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        array = Array(math.prod(shape), dtype)
        if array.size:
            inputs[name] = Field(array, shape[1:])
        return row_major(array, shape)

    for x in graph.input:
        kind = x.type.tensor_type
        shape = (1, *(dim.dim_value for dim in kind.shape.dim[1:]))
        tensors[x.name] = add_input(x.name, shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    for node in graph.node:
        operands = [tensors[name] for name in node.input]
        if (name := RANDOM_INPUTS.get(node.op_type)) and name not in inputs and not node.attribute:
            results: Sequence[Tensor] = [add_input(name, operands[0].shape, operands[0].dtype)]
        else:
            results = _fold(node, operands) or _apply(builder, node, operands)
        for name, result in zip(node.output, results, strict=True):
            tensors[name] = builder.stored(result) if uses[name] > 1 else result

    outputs: dict[str, Field] = {}
    for x in graph.output:
        result = tensors[x.name]
        if size := math.prod(result.shape):
            outputs[x.name] = Field(Array(size, result.dtype), result.shape[1:])
            builder.assign(row_major(outputs[x.name].array, result.shape), result)
    return lay_out(inputs, outputs, builder.loops, critic_apart)


def _fold(node: onnx.NodeProto, operands: Sequence[Tensor]) -> list[Tensor] | None:
    """Evaluates an operator on constants, such as the normalizer's scale. Returns None for any other."""
    arrays = [data for x in operands if (data := x.data) is not None]
    if len(arrays) < len(operands) or node.op_type in VIEWS or node.op_type.startswith("Random"):
        return None
    if node.op_type == "Cast" and arrays[0].dtype == np.int8:  # rounded weights are to stay small
        return None
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
        return [constant(x) for x in evaluator.run(None, dict(zip(node.input, arrays, strict=True)))]


def _apply(builder: Builder, node: onnx.NodeProto, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (rule := RULES.get(node.op_type)):
        raise Untranslatable(node.op_type)
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    try:
        inspect.signature(rule).bind(builder, *operands, **attributes)
    except TypeError:
        given = " and ".join([f"{len(operands)} inputs", *attributes])
        raise Untranslatable(f"{node.op_type} with {given}") from None
    try:
        returned = rule(builder, *operands, **attributes)
    except Untranslatable as detail:
        raise Untranslatable(f"{node.op_type} {detail}") from None
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) != len(node.output):
        raise Untranslatable(f"{node.op_type} with {len(node.output)} outputs")
    return results
