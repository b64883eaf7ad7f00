"""Lazy tensors, and the builder that turns them into loops.

A tensor is the formula for one of its elements. Slicing, transposing or broadcasting it only changes the
strides in that formula, and an elementwise operator wraps it. So neither takes a loop or memory until the
tensor is stored.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ppo_jax.export.source.program import (
    Array,
    Call,
    Expression,
    Index,
    Literal,
    Load,
    Loop,
    indices,
    terms,
    with_indices,
)

Shape = tuple[int, ...]

_MAX_TERMS = 40  # in one formula, so that an unrolled scan does not become a single line


class Axis(NamedTuple):
    """An axis of a view. Each step along it is `step` along the axis `source`, or none if that is None."""

    size: int
    source: int | None
    step: int = 1


@dataclass(frozen=True)
class Tensor:
    """An array of a known shape. Each `Index` in `element` has one stride for each axis."""

    shape: Shape
    element: Expression

    @property
    def dtype(self) -> np.dtype:
        return self.element.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> np.ndarray | None:
        """Its elements, if it is a constant."""
        match self.element:
            case Literal(value, dtype):
                return np.broadcast_to(np.array(value, dtype), self.shape)
            case Load(Array(data=np.ndarray() as data), Index(offset, strides), None):
                steps = [stride * data.itemsize for stride in strides]
                return np.lib.stride_tricks.as_strided(data[offset:], self.shape, steps, writeable=False)
        return None

    @property
    def order(self) -> list[int]:
        """Its axes from the slowest to the fastest, as they lie in the largest array that it reads."""
        loads = [x for x in terms(self.element) if isinstance(x, Load) and x.row is None]
        strides = max((x.index.strides for x in loads), key=np.count_nonzero, default=(0,) * self.ndim)
        return sorted(range(self.ndim), key=lambda axis: -abs(strides[axis]) or -math.inf)

    def view(self, axes: Sequence[Axis], starts: Mapping[int, int] = {}) -> "Tensor":
        """Returns its elements along other axes, from the position `starts`, which is 0 by default."""

        def moved(index: Index) -> Index:
            offset = index.offset + sum(start * index.strides[axis] for axis, start in starts.items())
            strides = (
                0 if x.source is None or x.size == 1 else x.step * index.strides[x.source] for x in axes
            )
            return Index(offset, tuple(strides))

        return Tensor(tuple(axis.size for axis in axes), with_indices(self.element, moved))

    def transpose(self, sources: Sequence[int | None]) -> "Tensor":
        """Returns it with its axes in this order, and a new one of size 1 for each None."""
        return self.view([Axis(1 if axis is None else self.shape[axis], axis) for axis in sources])

    def slice(self, axis: int, positions: range) -> "Tensor":
        axes = [Axis(size, source) for source, size in enumerate(self.shape)]
        axes[axis] = Axis(len(positions), axis, positions.step)
        return self.view(axes, {axis: positions.start})

    def broadcast(self, shape: Shape) -> "Tensor":
        sources = range(self.ndim - len(shape), self.ndim)
        kept = [axis if axis >= 0 and self.shape[axis] != 1 else None for axis in sources]
        return self.view([Axis(size, axis) for size, axis in zip(shape, kept, strict=True)])

    def reshaped(self, shape: Shape) -> "Tensor | None":
        """Returns it in another shape, or None if strides alone cannot do that."""
        strides = {x: _strides_after_reshape(self.shape, x.strides, shape) for x in indices(self.element)}
        moved = {x: Index(x.offset, new) for x, new in strides.items() if new is not None}
        if len(moved) < len(strides):
            return None
        return Tensor(shape, with_indices(self.element, moved.__getitem__))


def _strides_after_reshape(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    runs: list[tuple[int, int]] = []  # the size and the stride of each stretch of evenly spaced elements
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            continues = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if continues else size, stride))
    new_strides = [0] * len(new_shape)
    for axis, new_size in reversed(list(enumerate(new_shape))):
        if new_size > 1:
            size, new_strides[axis] = runs.pop()
            if size % new_size:
                return None
            if size > new_size:
                runs.append((size // new_size, new_strides[axis] * new_size))
    return tuple(new_strides)


def row_major(array: Array, shape: Shape) -> Tensor:
    """Returns all of an array as a tensor, with its last axis the fastest."""
    strides = tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))
    return Tensor(shape, Load(array, Index(0, strides)))


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Returns a constant, which stores only one element along any axis where all are equal."""
    values = compact = np.asarray(data, dtype)
    for axis in range(values.ndim if values.size else 0):
        if (compact == (first := compact.take([0], axis))).all():
            compact = first
    if compact.size == 1:
        return Tensor(values.shape, Literal(compact.item(), values.dtype))
    array = Array(compact.size, values.dtype, compact.ravel())
    return row_major(array, compact.shape).broadcast(values.shape)


def formula(op: str, *operands: Tensor, dtype: np.dtype | None = None) -> Tensor:
    """Applies an elementwise operator, with broadcasting. The dtype is by default the last operand's."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    elements = tuple(x.broadcast(shape).element for x in operands)
    return Tensor(shape, Call(op, elements, operands[-1].dtype if dtype is None else dtype))


def positions(shape: Shape, axis: int) -> Tensor:
    """Returns each element's position along one axis."""
    return Tensor(shape, Index(0, tuple(int(other == axis) for other in range(len(shape)))))


def look_up(table: Tensor, axis: int, rows: Tensor) -> Tensor:
    """Returns the elements of a stored table at the positions `rows` along one axis.

    Both have the same number of axes, and broadcast to each other along the others.
    """
    first = table.slice(axis, range(1))
    shape = np.broadcast_shapes(first.shape, rows.shape)
    row = rows.broadcast(shape).element

    def shifted(whole: Expression, start: Expression) -> Expression:
        if isinstance(whole, Call) and isinstance(start, Call):
            return replace(start, operands=tuple(map(shifted, whole.operands, start.operands)))
        if isinstance(whole, Load) and isinstance(start, Load) and whole.index.strides[axis]:
            return replace(start, row=row, row_stride=whole.index.strides[axis])
        return start

    return Tensor(shape, shifted(table.element, first.broadcast(shape).element))


def _is_stored(x: Expression) -> bool:
    """Returns whether an element is about as quick to compute again as to read from a copy.

    That includes scaled bytes, such as an image or int8 weights, whose copy would be four times as large.
    """
    match x:
        case Literal() | Load(row=None):
            return True
        case Call("Cast", (Load(row=None) as source,)):
            return source.dtype.itemsize == 1
        case Call("Mul", (Call("Cast") as source, Literal() | Load() as scale)):
            return _is_stored(source) and _is_stored(scale)
    return False


class Builder:
    """Collects the loops that compute tensors.

    Attributes:
        loops: In the order in which they run. An array no longer changes once its tensor has been returned.
    """

    def __init__(self) -> None:
        self.loops: list[Loop] = []

    def empty(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Tensor:
        """Returns a new array whose axes lie in `order`, by default row-major."""
        order = range(len(shape)) if order is None else order
        stored = row_major(Array(math.prod(shape), dtype), tuple(shape[axis] for axis in order))
        return stored.transpose(np.argsort(order).tolist())

    def assign(self, target: Tensor, value: Tensor) -> None:
        """Adds `target[...] = value`, with the loops in the order of the axes."""
        assert target.dtype == value.dtype
        both = formula("=", target, value)  # one tensor, so that both sides get the same axes
        both = both.transpose([axis for axis, size in enumerate(both.shape) if size > 1])
        for axis in reversed(range(1, both.ndim)):  # one long loop is quicker than two short ones
            merged = (
                *both.shape[: axis - 1],
                both.shape[axis - 1] * both.shape[axis],
                *both.shape[axis + 1 :],
            )
            both = both.reshaped(merged) or both
        assert isinstance(both.element, Call)
        place, element = both.element.operands
        assert isinstance(place, Load)
        self.loops.append(Loop(both.shape, place, element))

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        """Adds `target[...] = value`, with the loops in the order of the target's memory, and returns it."""
        self.assign(target.transpose(target.order), value.broadcast(target.shape).transpose(target.order))
        return target

    def stored(self, x: Tensor) -> Tensor:
        """Returns x in a form whose elements may be read many times."""
        return x if _is_stored(x.element) else self.write(self.empty(x.shape, x.dtype, x.order), x)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        is_repeated = math.prod(shape) > math.prod(x.shape)
        return (self.stored(x) if is_repeated else x).broadcast(shape)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if view := x.reshaped(shape):
            return view
        if (data := x.data) is not None:
            return constant(data.reshape(shape))
        return self.reshape(self.write(self.empty(x.shape, x.dtype), x), shape)

    def map(self, op: str, *operands: Tensor, dtype: np.dtype | None = None) -> Tensor:
        """Returns the `formula`, and first stores any operand that it would compute more than once."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        result = formula(op, *(self.expand(x, shape) for x in operands), dtype=dtype)
        return self.stored(result) if len(list(terms(result.element))) > _MAX_TERMS else result

    def accumulator(self, shape: Shape, axes: Collection[int], first: Tensor) -> Tensor:
        """Returns a new array that holds `first`, and has the size 1 along these axes of `shape`."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return self.write(self.empty(kept, first.dtype), first)

    def reduce(self, op: str, x: Tensor, axes: Collection[int], identity: float) -> Tensor:
        """Combines the elements along some axes, which stay with the size 1."""
        total = self.accumulator(x.shape, axes, constant(identity, x.dtype))
        running = total.broadcast(x.shape)
        self.assign(running, formula(op, running, x))
        return total
