"""An ONNX graph under construction, which simplifies itself as it grows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

OPSET = 15

Dim = Any  # an int, or jax's symbolic expression in the batch size
Shape = tuple[Dim, ...]


class Unsupported(Exception):
    """Says that this use of a primitive has no ONNX form here.

    Its message follows the primitive's name in the error that the user sees, as in "on an empty array".
    """


@dataclass(eq=False)
class Value:
    """A tensor: a node's output, a constant, or (with neither) an input or a weight."""

    shape: Shape
    dtype: np.dtype
    node: "Node | None" = None  # the node that computes it
    array: np.ndarray | None = None  # the elements of a constant
    alias: "Value | None" = None  # the same elements in another shape
    uncast: "Value | None" = None  # the same numbers in another dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    def made_by(self, op: str) -> "Node | None":
        """Returns the node that computes this value, if its operator is `op`."""
        return self.node if self.node and self.node.op == op else None


@dataclass(eq=False)
class Node:
    """One use of an ONNX operator."""

    op: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)


def is_static(*dims: Dim) -> bool:
    """Returns whether none of these sizes depends on the batch size."""
    return all(isinstance(dim, int | np.integer) for dim in dims)


def element_type(dtype: DTypeLike) -> int:
    """Returns ONNX's code for a dtype."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def unexpanded(x: Value) -> Value:
    """Returns the value that x is a broadcast of, or else x."""
    return node.inputs[0] if (node := x.made_by("Expand")) else x


def constant_array(x: Value) -> np.ndarray | None:
    """Returns the elements of x, or None if they depend on the inputs, the weights or the batch size."""
    array = unexpanded(x).array
    return np.broadcast_to(array, x.shape) if array is not None and is_static(*x.shape) else None


def is_always(x: Value, number: float) -> bool:
    """Returns whether x is a constant whose elements all equal `number`."""
    array = unexpanded(x).array
    return array is not None and bool((array == number).all())


def _without_ones(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _padded(shape: Shape, ndim: int) -> Shape:
    """Returns the shape with leading axes of size 1, up to `ndim` axes."""
    return (1,) * (ndim - len(shape)) + shape


def _broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    ndim = max(map(len, shapes))
    columns = zip(*(_padded(shape, ndim) for shape in shapes), strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


def _aliases(x: Value | None) -> Iterator[Value]:
    """Yields x, and then the values that hold its elements in other shapes."""
    while x is not None:
        yield x
        x = x.alias


class Graph:
    """A list of ONNX nodes, with numpy-like methods that add to it.

    Every method returns a value of exactly the shape and dtype asked for. Most look through the node that
    computed their operand (a reshape of a reshape, a sum with a broadcast) and leave that node unused. Only
    the nodes that an output needs are written.

    Args:
        batched: The input whose first axis gives the batch size at run time.
    """

    def __init__(self, batched: Value) -> None:
        self.nodes: list[Node] = []  # in an order in which they can run
        self.batched = batched
        self._constants: dict[tuple, Value] = {}
        self._shared: dict[tuple, Value] = {}

    def append(
        self, op: str, inputs: Sequence[Value], outputs: Sequence[Value], attributes: dict[str, Any]
    ) -> None:
        """Adds a node as it is given, with no simplification."""
        node = Node(op, tuple(inputs), attributes, list(outputs))
        for output in outputs:
            output.node = node
        self.nodes.append(node)

    def op(
        self, op: str, inputs: Sequence[Value], shape: Shape, dtype: DTypeLike | None = None, **attrs: Any
    ) -> Value:
        """Adds a pure operator, or reuses an identical node, and returns its one output.

        The output's dtype defaults to that of the first input.
        """
        if any(x.empty for x in inputs):
            raise Unsupported("on an empty array")
        key = (op, tuple(inputs), tuple(shape), repr(attrs))
        if key not in self._shared:
            self._shared[key] = Value(tuple(shape), np.dtype(dtype or inputs[0].dtype))
            self.append(op, inputs, [self._shared[key]], attrs)
        return self._shared[key]

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Value:
        array = np.array(data, dtype, order="C")
        key = (array.dtype, array.shape, array.tobytes())
        return self._constants.setdefault(key, Value(array.shape, array.dtype, array=array))

    def ints(self, numbers: Any) -> Value:
        """Returns an int64 constant, which is how ONNX takes axes and shapes."""
        return self.constant(numbers, np.int64)

    def full(self, shape: Shape, number: Any, dtype: DTypeLike) -> Value:
        return self.expand(self.constant(number, dtype), shape)

    def dim(self, dim: Dim) -> Value:
        """Returns the size of an axis as a tensor, int64 `[1]`."""
        if is_static(dim):
            return self.ints([dim])
        batch = self.batched.shape[0]
        factor = dim // batch
        if not is_static(factor) or factor * batch != dim:
            raise Unsupported(f"with an axis of size {dim}, which is no multiple of the batch size")
        size = self.op("Shape", [self.batched], (1,), np.int64, end=1)
        return size if factor == 1 else self.op("Mul", [size, self.ints([factor])], (1,))

    def dims(self, shape: Shape) -> Value:
        """Returns a shape as a tensor, int64 `[len(shape)]`."""
        if is_static(*shape):
            return self.ints(shape)
        return self.concat([self.dim(dim) for dim in shape], 0)

    def arange(self, size: Dim, dtype: DTypeLike) -> Value:
        if is_static(size):
            return self.constant(np.arange(size), dtype)
        limit = self.reshape(self.dim(size), ())
        return self.cast(self.op("Range", [self.ints(0), limit, self.ints(1)], (size,)), dtype, exact=True)

    def cast(self, x: Value, dtype: DTypeLike, exact: bool = False) -> Value:
        """Returns x in another dtype. `exact` promises that every element fits, so the cast can be undone."""
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if x.empty:
            return Value(x.shape, dtype)
        if x.array is not None:
            return self.constant(x.array.astype(dtype))
        if node := x.made_by("Expand"):
            return self.expand(self.cast(node.inputs[0], dtype, exact), x.shape)
        if x.uncast is not None:
            return self.cast(x.uncast, dtype, exact or np.can_cast(x.dtype, dtype))
        result = self.op("Cast", [x], x.shape, dtype, to=element_type(dtype))
        if dtype.kind != "f" and (exact or np.can_cast(x.dtype, dtype)):
            result.uncast = x
        return result

    def reshape(self, x: Value, shape: Shape) -> Value:
        shape = tuple(shape)
        for alias in _aliases(x):
            if alias.shape == shape:
                return alias
        if x.array is not None:
            return self.constant(x.array.reshape(shape))
        if x.uncast is not None:
            return self.cast(self.reshape(x.uncast, shape), x.dtype, exact=True)
        if (node := x.made_by("Expand")) and _without_ones(x.shape) == _without_ones(shape):
            source_shape = _padded(node.inputs[0].shape, x.ndim)
            sizes = (size for size, dim in zip(source_shape, x.shape, strict=True) if dim != 1)
            compact_shape = tuple(1 if dim == 1 else next(sizes) for dim in shape)
            return self.expand(self.reshape(node.inputs[0], compact_shape), shape)
        source = x.alias if x.alias and x.made_by("Reshape") else x
        if not shape:  # Reshape would take an empty tensor as its target
            return self.op("Squeeze", [source], ())
        inferred = next((axis for axis, dim in enumerate(shape) if not is_static(dim)), None)
        target = tuple(-1 if axis == inferred else dim for axis, dim in enumerate(shape))
        result = self.op("Reshape", [source, self.dims(target)], shape)
        result.alias = source
        return result

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        perm = [int(axis) for axis in permutation]
        shape = tuple(x.shape[axis] for axis in perm)
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.array is not None:
            return self.constant(x.array.transpose(perm))
        if node := x.made_by("Transpose"):
            return self.transpose(node.inputs[0], [node.attributes["perm"][axis] for axis in perm])
        return self.op("Transpose", [x], shape, perm=perm)

    def expand(self, x: Value, shape: Shape) -> Value:
        """Broadcasts x to a shape, as numpy does."""
        shape = tuple(shape)
        if 0 in shape:
            return Value(shape, x.dtype)
        if _padded(x.shape, len(shape)) == shape:
            return self.reshape(x, shape)
        x = self._compact(x)
        # A 1 leaves an axis as it is, so the target is a constant unless the batch axis itself is new.
        sizes = _padded(x.shape, len(shape))
        target = tuple(1 if size == dim else dim for size, dim in zip(sizes, shape, strict=True))
        return self.op("Expand", [x, self.dims(target)], shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if not part.empty]
        first = parts[0]
        if len(parts) == 1:
            return first
        arrays = [array for part in parts if (array := constant_array(part)) is not None]
        if len(arrays) == len(parts):
            return self.constant(np.concatenate(arrays, axis))
        sources = [part.uncast for part in parts if part.uncast]
        if len(sources) == len(parts) and len({source.dtype for source in sources}) == 1:
            return self.cast(self.concat(sources, axis), first.dtype, exact=True)
        size = sum(part.shape[axis] for part in parts)
        return self.op("Concat", parts, (*first.shape[:axis], size, *first.shape[axis + 1 :]), axis=int(axis))

    def slice(self, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        """Returns `size` elements along one axis, from `start`."""
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        if shape == x.shape:
            return x
        if 0 in shape:
            return Value(shape, x.dtype)
        if not is_static(start, size):
            raise Unsupported("on a part of the batch axis")
        stop = start + (size - 1) * step + 1
        bounds = [start, stop, axis] if step == 1 else [start, stop, axis, step]
        return self.op("Slice", [x, *(self.ints([bound]) for bound in bounds)], shape)

    def map(self, op: str, *operands: Any, dtype: DTypeLike | None = None, **attrs: Any) -> Value:
        """Applies an elementwise operator, with broadcasting.

        Python numbers take the dtype of the last operand that is a `Value`.
        """
        last = next(x for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.constant(x, last.dtype) for x in operands]
        shape = _broadcast_shapes([x.shape for x in values])
        values = [self._compact(x) for x in values]  # ONNX broadcasts by itself
        dtype = dtype or last.dtype

        # Move the operator before a transpose, which then cancels with the next: convolutions stay in NCHW.
        matrices = [x for x in values if len(_without_ones(x.shape)) > 1]
        transposes = [node for x in matrices if x.ndim == len(shape) and (node := x.made_by("Transpose"))]
        perms = {tuple(node.attributes["perm"]) for node in transposes}
        if len(transposes) == len(matrices) and len(perms) == 1:
            perm = perms.pop()
            inverse = np.argsort(perm).tolist()
            untransposed = [
                self.transpose(self.reshape(x, _padded(x.shape, len(perm))), inverse) for x in values
            ]
            return self.expand(self.transpose(self.map(op, *untransposed, dtype=dtype, **attrs), perm), shape)

        result = self.op(op, values, _broadcast_shapes([x.shape for x in values]), dtype, **attrs)
        return self.expand(result, shape)

    def _compact(self, x: Value) -> Value:
        """Returns the smallest existing value that broadcasts to x."""
        x = unexpanded(x)
        if x.array is not None:
            leading = next((axis for axis, dim in enumerate(x.shape) if dim != 1), x.ndim)
            return self.reshape(x, x.shape[leading:])
        fits = (alias for alias in _aliases(x) if _padded(alias.shape, x.ndim) == x.shape)
        return min(fits, key=lambda alias: alias.ndim)


def type_of(x: Value) -> onnx.TypeProto:
    """Returns the ONNX type of x, with a name for each axis that depends on the batch size."""
    dims = [int(dim) if is_static(dim) else None if dim is None else str(dim) for dim in x.shape]
    return onnx.helper.make_tensor_type_proto(element_type(x.dtype), dims)


def node_proto(node: Node, names: Mapping[Value, str]) -> onnx.NodeProto:
    inputs, outputs = [names[x] for x in node.inputs], [names[x] for x in node.outputs]
    return onnx.helper.make_node(node.op, inputs, outputs, name=outputs[0], **node.attributes)


def _live_nodes(nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
    """Returns the nodes that the outputs depend on, in their original order."""
    live, needed = set(outputs), []
    for node in reversed(nodes):
        if live.intersection(node.outputs):
            live.update(node.inputs)
            needed.append(node)
    return needed[::-1]


def graph_proto(
    graph: Graph, inputs: Mapping[str, Value], outputs: Mapping[str, Value], weights: Mapping[Value, str]
) -> tuple[onnx.GraphProto, dict[Value, str]]:
    """Returns the ONNX graph without initializers, and the names of the constants and weights it reads."""
    names = {x: name for name, x in inputs.items()}
    for name, x in outputs.items():
        if x.node is None or x in names:  # a tensor has one name, and an output must come from a node
            source, x = x, Value(x.shape, x.dtype)
            graph.append("Identity", [source], [x], {})
        names[x] = name
    boundary = {name: x for x, name in names.items()}
    taken, counts = set(boundary), Counter[str]()

    def give_name(x: Value, stem: str, numbered: bool = True) -> None:
        name = stem
        while numbered or name in taken:
            name, numbered = f"{stem}_{counts[stem]}", False
            counts[stem] += 1
        names[x] = name
        taken.add(name)

    nodes = _live_nodes(graph.nodes, (boundary[name] for name in outputs))
    initializers, intermediates = {}, []
    for node in nodes:
        for x in node.inputs:
            if x not in names:
                give_name(x, weights.get(x, "constant"), numbered=x not in weights)
                initializers[x] = names[x]
        for x in node.outputs:
            if x not in names:
                give_name(x, node.op.lower())
                intermediates.append(x)

    def value_infos(values: Iterable[Value]) -> list[onnx.ValueInfoProto]:
        return [onnx.helper.make_value_info(names[x], type_of(x)) for x in values]

    proto = onnx.helper.make_graph(
        [node_proto(node, names) for node in nodes],
        "policy",
        value_infos(inputs.values()),
        value_infos(boundary[name] for name in outputs),
        value_info=value_infos(intermediates),
    )
    return proto, initializers
