"""A model for one agent as loops over flat arrays, in no particular language."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

BOOL, FLOAT, INT = np.dtype(bool), np.dtype(np.float32), np.dtype(np.int32)


class Untranslatable(Exception):
    """Says that source code cannot hold an operator. Its message names it, as in "Pow on int32"."""


@dataclass(eq=False)
class Array:
    """Flat storage: an input, an output, a constant or scratch space."""

    size: int
    dtype: np.dtype
    data: np.ndarray | None = None  # the elements of a constant

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Literal:
    value: float
    dtype: np.dtype


@dataclass(frozen=True)
class Index:
    """The integer `offset + strides[0] * i0 + strides[1] * i1 + ...`, where the i are the loops' counters."""

    offset: int
    strides: tuple[int, ...]
    dtype: np.dtype = INT


@dataclass(frozen=True)
class Load:
    """The element `array[index + row * row_stride]`. Only a lookup has a `row`, which the data decide."""

    array: Array
    index: Index
    row: "Expression | None" = None
    row_stride: int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


@dataclass(frozen=True)
class Call:
    """An elementwise ONNX operator, applied to single elements."""

    op: str
    operands: tuple["Expression", ...]
    dtype: np.dtype


Expression = Literal | Index | Load | Call


def terms(x: Expression) -> Iterator[Expression]:
    """Yields an expression and all those inside it."""
    yield x
    if isinstance(x, Call):
        for operand in x.operands:
            yield from terms(operand)
    elif isinstance(x, Load):
        yield x.index
        if x.row is not None:
            yield from terms(x.row)


def indices(x: Expression) -> list[Index]:
    return [term for term in terms(x) if isinstance(term, Index)]


def with_indices(x: Expression, change: Callable[[Index], Index]) -> Expression:
    """Returns the expression with each `Index` in it changed."""
    match x:
        case Index():
            return change(x)
        case Load():
            return replace(x, index=change(x.index), row=x.row and with_indices(x.row, change))
        case Call():
            return replace(x, operands=tuple(with_indices(operand, change) for operand in x.operands))
    return x


def with_loads(x: Expression, change: Callable[[Load], Load]) -> Expression:
    """Returns the expression with each `Load` in it changed."""
    match x:
        case Load():
            return change(replace(x, row=x.row and with_loads(x.row, change)))
        case Call():
            return replace(x, operands=tuple(with_loads(operand, change) for operand in x.operands))
    return x


class Loop(NamedTuple):
    """Nested loops of these `sizes`, the outermost first, around `target = value`.

    A sum is a loop whose target stays in place along some axes, and whose value reads that target.
    """

    sizes: tuple[int, ...]
    target: Load
    value: Expression

    @property
    def arrays(self) -> list[Array]:
        """The arrays that it writes or reads, each once, and the target's first."""
        loads = (self.target, *(term for term in terms(self.value) if isinstance(term, Load)))
        return list(dict.fromkeys(load.array for load in loads))


class Field(NamedTuple):
    """An input or an output. `shape` is the model's, without the batch axis."""

    array: Array
    shape: tuple[int, ...]


class Routine(NamedTuple):
    """Loops that run in order, and the scratch arrays that only they use: one for each dtype."""

    loops: list[Loop]
    scratch: list[Array]


class Program(NamedTuple):
    """A whole model. Inputs and outputs have the ONNX model's names, and none is empty.

    Attributes:
        main: Computes all outputs, except what `critic` does.
        critic: If it is apart, what only the output `value` needs. It runs second.
        shared: The arrays that `main` writes and `critic` reads.
    """

    inputs: dict[str, Field]
    outputs: dict[str, Field]
    main: Routine
    critic: Routine | None
    shared: list[Array]

    @property
    def routines(self) -> list[Routine]:
        return [self.main, self.critic] if self.critic else [self.main]

    @property
    def constants(self) -> list[Array]:
        used = (array for routine in self.routines for loop in routine.loops for array in loop.arrays)
        return [array for array in dict.fromkeys(used) if array.data is not None]

    @property
    def scratch_bytes(self) -> int:
        return sum(x.nbytes for x in self.shared) + sum(x.nbytes for r in self.routines for x in r.scratch)

    @property
    def operations(self) -> int:
        """The number of assignments in one call, which are nearly all a multiplication and an addition."""
        return sum(math.prod(loop.sizes) for routine in self.routines for loop in routine.loops)
