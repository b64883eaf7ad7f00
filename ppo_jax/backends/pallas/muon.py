"""The kernels that orthogonalize the hidden layers' momentum and take Muon's step, as `algo.muon` does.

With the Gram matrix G = x' x, an iteration turns x into a x + (b x + c x G) G, which needs only G and
some rows of x at a time. So one program takes a narrow matrix through all iterations, while a wide one is
shared out in strips of rows, with a launch for G and one for x in each iteration.

No singular value of x passes 1.21, so the products' operands are float16. Padding is 0 and stays 0.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.algo.muon import EPSILON, ITERATIONS, POLYNOMIAL, RMS
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.adam import Momentum
from ppo_jax.backends.pallas.gradient import read_coefficients
from ppo_jax.backends.pallas.layers import Packed, block_offsets, write_weights
from ppo_jax.backends.pallas.layout import ALIGNMENT, Layout
from ppo_jax.backends.pallas.mlp import widths
from ppo_jax.backends.pallas.ops import Ref, Slice, block_index, dot, shapes_of, total
from ppo_jax.backends.pallas.tuning import MIN_SIDE, Tuning, side

_STRIP = MIN_SIDE  # rows; few, so that many programs share a large matrix
_TUNING = Tuning(warps=8, stages=1)
# G is stored once for each product with it. Triton would keep a single copy in registers, which overflow.
_COPIES = 2

Strip = list[jax.Array]  # some rows of a matrix, in the chunks of its columns


def muon_step(
    layout: Layout, params: Packed, momentum: Momentum, coefficients: jax.Array, interpret: bool
) -> Packed:
    """Returns the parameters with the hidden layers' weights moved. `coefficients` is as in `Inputs`."""
    is_narrow = all(len(chunks) == 1 for chunks in layout.slices[1:-1])
    return (_step_whole if is_narrow else _step_in_strips)(layout, params, momentum, coefficients, interpret)


@dataclass(frozen=True)
class _Matrix:
    """The weights of one hidden layer of one body, inside a kernel."""

    layout: Layout
    interpret: bool
    layer: int
    body: jax.Array
    own: tuple[Any, int]  # the start and size of this program's strip

    @property
    def rows(self) -> list[Slice]:
        return self.layout.slices[self.layer]

    @property
    def columns(self) -> list[Slice]:
        return self.layout.slices[self.layer + 1]

    def place(self, rows: Slice, columns: Slice) -> tuple[jax.Array, jax.Array]:
        return self.body, block_offsets(self.layout, self.layer, rows, columns)

    def gram_place(self, copy: int, rows: Slice, columns: Slice) -> tuple[Any, ...]:
        return copy, self.body, self.layer, pl.ds(*rows), pl.ds(*columns)

    def reader(self, x: Momentum) -> Callable[[Slice, Slice], jax.Array]:
        """Returns a function that reads a block. If `x` has its squares, it is divided by its norm."""
        scale: Any = 1.0
        if x.squares is not None:
            first, end = (at // ALIGNMENT for at in self.layout.weights_at[self.layer : self.layer + 2])
            (blocks,) = block_index((first, side(end - first)))
            squares = triton.load(x.squares, (self.body, blocks), self.interpret)
            scale = 1 / (jnp.sqrt(jnp.where(blocks < end, squares, 0.0).sum()) + EPSILON)
        return lambda rows, columns: scale * x.packed[self.place(rows, columns)]

    def move(self, params: Packed, coefficients_ref: Ref, rows: Slice, direction: Strip) -> None:
        """Takes the step on some rows. Its length follows the matrix's size without padding."""
        longer = [max(widths(body)[self.layer : self.layer + 2]) for body in self.layout.mlp.bodies]
        rate = RMS * read_coefficients(coefficients_ref).learning_rate
        length = jnp.where(self.body == 0, rate * math.sqrt(longer[0]), rate * math.sqrt(longer[-1]))
        for columns, x in zip(self.columns, direction, strict=True):
            place = self.place(rows, columns)
            write_weights(params, place, params.exact[place] - length * x)


def _step_whole(
    layout: Layout, params: Packed, momentum: Momentum, coefficients: jax.Array, interpret: bool
) -> Packed:
    def iteration(_: int, x: list[Strip]) -> list[Strip]:
        (chunk,) = zip(*x, strict=True)
        gram = _gram(chunk, chunk)
        return [_iterate(strip, lambda *_: gram) for strip in x]

    def mlp_muon(matrix: _Matrix, momentum: Momentum, coefficients_ref: Ref, out: Packed) -> None:
        read = matrix.reader(momentum)
        x = [[read(rows, columns) for columns in matrix.columns] for rows in matrix.rows]
        for rows, strip in zip(matrix.rows, lax.fori_loop(0, ITERATIONS, iteration, x), strict=True):
            matrix.move(out, coefficients_ref, rows, strip)

    one_program = [_STRIP] * (layout.layers - 1)
    return _launch(mlp_muon, layout, one_program, params, interpret)(momentum, coefficients)


def _step_in_strips(
    layout: Layout, params: Packed, momentum: Momentum, coefficients: jax.Array, interpret: bool
) -> Packed:
    def mlp_muon_gram(matrix: _Matrix, x: Momentum, out_ref: Ref) -> None:
        read = matrix.reader(x)
        left = [read(rows, matrix.own) for rows in matrix.rows]
        for columns in matrix.columns:
            block = _gram(left, [read(rows, columns) for rows in matrix.rows])
            for copy in range(_COPIES):
                out_ref[matrix.gram_place(copy, matrix.own, columns)] = block

    def next_strip(matrix: _Matrix, x: Momentum, gram_ref: Ref) -> Strip:
        read, chunks = matrix.reader(x), matrix.columns
        strip = [read(matrix.own, columns) for columns in chunks]
        return _iterate(strip, lambda copy, i, j: gram_ref[matrix.gram_place(copy, chunks[i], chunks[j])])

    def mlp_muon_iterate(matrix: _Matrix, x: Momentum, gram_ref: Ref, out_ref: Ref) -> None:
        for columns, chunk in zip(matrix.columns, next_strip(matrix, x, gram_ref), strict=True):
            out_ref[matrix.place(matrix.own, columns)] = chunk

    def mlp_muon_step(
        matrix: _Matrix, x: Momentum, gram_ref: Ref, coefficients_ref: Ref, out: Packed
    ) -> None:
        matrix.move(out, coefficients_ref, matrix.own, next_strip(matrix, x, gram_ref))

    inputs, units = zip(*layout.shapes[:-1], strict=True)
    grams = jax.ShapeDtypeStruct((_COPIES, layout.bodies, len(units), max(units), max(units)), jnp.float16)
    gram = _launch(mlp_muon_gram, layout, units, grams, interpret)
    iterate = _launch(mlp_muon_iterate, layout, inputs, shapes_of(momentum.packed), interpret)
    x = momentum
    for _ in range(ITERATIONS - 1):
        x = Momentum(iterate(x, gram(x)))
    return _launch(mlp_muon_step, layout, inputs, params, interpret)(x, gram(x), coefficients)


def _gram(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> jax.Array:
    """Returns a block of G, from all rows of two chunks of x's columns."""
    return _half(total(dot(_half(x), _half(y), (0, 0)) for x, y in zip(left, right, strict=True)))


def _iterate(strip: Strip, gram: Callable[[int, int, int], jax.Array]) -> Strip:
    """Returns some rows of x after one iteration. `gram` gives a block of G, by its copy and its chunks."""
    a, b, c = POLYNOMIAL

    def times_gram(x: Strip, copy: int) -> Strip:
        chunks = range(len(x))
        return [total(dot(_half(x[i]), gram(copy, i, j)) for i in chunks) for j in chunks]

    inner = [b * x + c * product for x, product in zip(strip, times_gram(strip, 0), strict=True)]
    return [a * x + product for x, product in zip(strip, times_gram(inner, 1), strict=True)]


def _half(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float16)


def _launch(
    kernel: Callable[..., None], layout: Layout, rows: Sequence[int], output: Any, interpret: bool
) -> Callable[..., Any]:
    """Returns `kernel` as a function of arrays, which runs it on all matrices in one launch.

    Args:
        kernel: Takes a `_Matrix`, the function's arguments and the output.
        rows: Of each hidden layer's result. Each strip of them gets a program.
        output: Its shape, or the `Packed` parameters, which the kernel then changes in place.
    """
    changed = output if isinstance(output, Packed) else ()

    def program(_: Any, *refs: Any) -> None:
        strip, layer, body = map(pl.program_id, range(3))
        own = pl.multiple_of(strip * _STRIP, _STRIP), _STRIP
        for i, count in enumerate(rows):  # each layer has its own sizes, and so its own code
            run = functools.partial(kernel, _Matrix(layout, interpret, i, body, own), *refs)
            pl.when((layer == i) & (own[0] < count))(run)

    program.__name__ = kernel.__name__  # which a profile shows
    grid = max(rows) // _STRIP, len(rows), layout.bodies
    in_place = {i: i for i in range(len(jax.tree.leaves(changed)))}
    call = triton.launch(program, grid, [shapes_of(output)], _TUNING, interpret, in_place=in_place)
    return lambda *arguments: call(changed, *arguments)[0]
