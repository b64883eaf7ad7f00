"""Traces a jax function once, with a symbolic batch size, and lowers it to an ONNX template."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.graph import Dim, Graph, Value, graph_proto
from ppo_jax.export.lowering.interpreter import DTYPES, Result, Unexportable, interpret
from ppo_jax.export.lowering.template import Template, WeightSlot
from ppo_jax.utils import imports


@dataclass(frozen=True)
class NoiseSpec:
    """Describes float32 `[batch, width]` noise that is drawn inside the graph.

    The noise is uniform on [0, 1), or standard normal.
    """

    kind: Literal["uniform", "normal"]
    width: int


def lower(
    fn: Callable[[Any, dict[str, jax.Array], dict[str, jax.Array]], Mapping[str, jax.Array]],
    weights: Any,
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    noise: Mapping[str, NoiseSpec],
    optional: Collection[str] = (),
    rewrite: Callable[[Graph], None] | None = None,
) -> Template:
    """Lowers `fn(weights, inputs, noise)`, whose dict of results gives the outputs' names and order.

    Only the shapes and dtypes of `weights` matter here. `inputs` have no batch axis: each gains one, and is
    an input of the model whether or not `fn` reads it. int32 is int64 at the model's boundary.

    Args:
        optional: Inputs that `fn` does not read, and that a caller may leave out.
        rewrite: Replaces nodes of the finished graph.
    """
    if not inputs:
        raise UsageError("An ONNX model needs at least one input, to give it the batch size.")
    (batch,) = jax.export.symbolic_shape("batch")
    paths, tree = jax.tree_util.tree_flatten_with_path(weights)
    weight_specs = [_spec(leaf.shape, leaf.dtype) for _, leaf in paths]
    input_specs = [_spec((batch, *spec.shape), spec.dtype) for spec in inputs.values()]
    noise_specs = [_spec((batch, draw.width), np.float32) for draw in noise.values()]
    output_names: list[str] = []

    def flat_fn(leaves: list, arrays: list, draws: list) -> list[jax.Array]:
        # Only lists cross the trace, because jax would sort a dict.
        named = dict(zip(inputs, arrays, strict=True)), dict(zip(noise, draws, strict=True))
        results = fn(jax.tree.unflatten(tree, leaves), *named)
        output_names.extend(results)
        return list(results.values())

    try:
        jaxpr = jax.make_jaxpr(flat_fn)(weight_specs, input_specs, noise_specs)
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise UsageError(
            f"{imports.explain('Tracing the network for a batch of any size', error)}. That size is no "
            "Python int: write x.shape[0] for len(x), and neither loop over it nor compare it."
        ) from error
    if clashes := sorted(set(inputs) & set(output_names)):
        raise UsageError(f"'{clashes[0]}' names both an input and an output of the ONNX model. Rename one.")

    graph_inputs = {
        name: Value(spec.shape, _boundary_dtype(name, spec.dtype))
        for name, spec in zip(inputs, input_specs, strict=True)
    }
    # The batch size is read from an input at run time, which must not be empty if that can be helped.
    g = Graph(min(graph_inputs.values(), key=lambda x: x.empty))
    weight_paths = {
        Value(spec.shape, spec.dtype): jax.tree_util.keystr(path, simple=True, separator=".") or "weights"
        for (path, _), spec in zip(paths, weight_specs, strict=True)
    }
    input_values = [
        g.cast(x, spec.dtype, exact=True) for x, spec in zip(graph_inputs.values(), input_specs, strict=True)
    ]
    args = [*weight_paths, *input_values, *_add_noise(g, noise, batch)]
    results = zip(output_names, interpret(g, jaxpr, args), strict=True)
    graph_outputs = {name: _to_output(g, name, result) for name, result in results}
    if rewrite:
        rewrite(g)

    proto, initializers = graph_proto(g, graph_inputs, graph_outputs, weight_paths)
    constants = {name: x.array for x, name in initializers.items() if x.array is not None}
    constants |= {name: np.zeros((1, *inputs[name].shape), graph_inputs[name].dtype) for name in optional}
    slots = [
        WeightSlot(initializers.get(x, path), x.shape, x.dtype, x in initializers)
        for x, path in weight_paths.items()
    ]
    return Template(proto, constants, slots, tree)


def _spec(shape: tuple[Dim, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def _boundary_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """Returns the dtype that an array has as an input or output of the model."""
    if dtype.name not in DTYPES:
        raise UsageError(f"The ONNX model's '{name}' would be {dtype}. Use one of: {', '.join(DTYPES)}.")
    return np.dtype(np.int64) if dtype == np.int32 else dtype


def _add_noise(g: Graph, noise: Mapping[str, NoiseSpec], batch: Dim) -> list[Value]:
    """Adds the random nodes, and returns a value for each entry of `noise`.

    All noise of one kind is sliced from a single node. onnxruntime seeds its random nodes with consecutive
    numbers, and after `set_seed(0)` two uniform nodes had a correlation of 0.09.
    """
    draws = {}
    for kind, op in (("uniform", "RandomUniformLike"), ("normal", "RandomNormalLike")):
        widths = {name: draw.width for name, draw in noise.items() if draw.kind == kind}
        columns, start = Value((batch, sum(widths.values())), np.dtype(np.float32)), 0
        if not columns.empty:
            g.append(op, [g.full(columns.shape, 0, columns.dtype)], [columns], {})
        for name, width in widths.items():
            draws[name] = g.slice(columns, 1, start, width)
            start += width
    return [draws[name] for name in noise]


def _to_output(g: Graph, name: str, x: Result) -> Value:
    if isinstance(x, Unexportable):
        raise UsageError(x.message)
    dtype = _boundary_dtype(name, x.dtype)
    if x.empty:  # nothing inside the graph is empty, so this output has no node yet
        return g.op("Expand", [g.constant(0, dtype), g.dims(x.shape)], x.shape)
    return g.cast(x, dtype)
