"""The rules for primitives that rearrange elements: reshapes, slices, pads and gathers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ppo_jax.export.lowering.graph import Dim, Graph, Shape, Unsupported, Value, constant_array, is_static
from ppo_jax.export.lowering.rules.math import equal, where, widen


def _replace_axis(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """Returns the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _place_axes(g: Graph, x: Value, axes: Sequence[int], ndim: int) -> Value:
    """Returns x with `ndim` axes: its own at the positions `axes`, and the others of size 1."""
    sizes = dict(zip(axes, x.shape, strict=True))
    x = g.transpose(x, np.argsort(axes).tolist())
    return g.reshape(x, tuple(sizes.get(axis, 1) for axis in range(ndim)))


def _broadcast_in_dim(g: Graph, out: Value, x: Value, *, broadcast_dimensions: Any, **_: Any) -> Value:
    return g.expand(_place_axes(g, x, broadcast_dimensions, out.ndim), out.shape)


def _iota(g: Graph, out: Value, *, dimension: int, **_: Any) -> Value:
    return g.expand(
        _place_axes(g, g.arange(out.shape[dimension], out.dtype), [dimension], out.ndim), out.shape
    )


def _reshape(g: Graph, out: Value, x: Value, *, dimensions: Sequence[int] | None, **_: Any) -> Value:
    return g.reshape(x if dimensions is None else g.transpose(x, dimensions), out.shape)


def stack(g: Graph, parts: Sequence[Value], axis: int) -> Value:
    return g.concat([g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def unstack(g: Graph, x: Value, axis: int) -> list[Value]:
    shape = _replace_axis(x.shape, axis)
    if x.empty:
        return [Value(shape, x.dtype)] * x.shape[axis]
    return [g.reshape(g.slice(x, axis, index, 1), shape) for index in range(x.shape[axis])]


def _split(g: Graph, out: Value, x: Value, *, sizes: Sequence[Dim], axis: int) -> list[Value]:
    return [g.slice(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _slice(g: Graph, out: Value, x: Value, *, start_indices: Any, strides: Any, **_: Any) -> Value:
    for axis, start in enumerate(start_indices):
        x = g.slice(x, axis, start, out.shape[axis], strides[axis] if strides else 1)
    return x


def _rev(g: Graph, out: Value, x: Value, *, dimensions: Sequence[int]) -> Value:
    if not dimensions:
        return x
    starts, stops, steps = (g.ints([n] * len(dimensions)) for n in (-1, np.iinfo(np.int32).min, -1))
    return g.op("Slice", [x, starts, stops, g.ints(dimensions), steps], x.shape)


def pad(g: Graph, x: Value, fill: Value, config: Sequence[tuple[int, int, int]]) -> Value:
    """Pads x as `lax.pad` does, by (low, high, interior) for each axis. A negative low or high crops."""
    if not all(is_static(*widths) for widths in config):
        raise Unsupported("by an amount that depends on the batch size")
    lows, highs = [low for low, _, _ in config], [high for _, high, _ in config]
    for axis, (_, _, interior) in enumerate(config):
        if interior:  # follow every element with its gap, then crop the last gap
            column = g.reshape(x, _replace_axis(x.shape, axis, x.shape[axis], 1))
            gaps = [(0, interior if other == axis + 1 else 0, 0) for other in range(column.ndim)]
            x = g.reshape(
                pad(g, column, fill, gaps), _replace_axis(x.shape, axis, x.shape[axis] * (interior + 1))
            )
            highs[axis] -= interior
    sizes = [low + dim + high for low, dim, high in zip(lows, x.shape, highs, strict=True)]
    widths = np.maximum([lows, highs], 0)
    if widths.any():
        shape = tuple(dim + int(extra) for dim, extra in zip(x.shape, widths.sum(0), strict=True))
        padded = g.op("Pad", [widen(g, x), g.ints(widths.ravel()), widen(g, fill)], shape)
        x = g.cast(padded, x.dtype, exact=True)
    for axis, low in enumerate(lows):
        x = g.slice(x, axis, max(-low, 0), sizes[axis])
    return x


def _pad(g: Graph, out: Value, x: Value, fill: Value, *, padding_config: Any, **_: Any) -> Value:
    return g.expand(fill, out.shape) if x.empty else pad(g, x, fill, padding_config)


def _clamp_start(g: Graph, start: Value, dim: Dim, size: Dim) -> Value:
    """Returns a window's start, moved so that the window lies inside its axis, as XLA does."""
    if size == dim:
        return g.full(start.shape, 0, start.dtype)
    if not is_static(size):
        raise Unsupported("on a part of the batch axis")
    if is_static(dim):
        if (array := constant_array(start)) is not None:
            return g.constant(np.clip(array, 0, dim - size), start.dtype)
        return g.map("Min", g.map("Max", start, 0), dim - size)
    last = g.map("Sub", g.cast(g.reshape(g.dim(dim), ()), start.dtype), size)
    return g.map("Min", g.map("Max", start, 0), last)


def _dynamic_slice(g: Graph, out: Value, x: Value, *starts: Value, **_: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, out.shape, strict=True)):
        start = _clamp_start(g, widen(g, start), x.shape[axis], size)
        if start.array is not None:
            x = g.slice(x, axis, int(start.array), size)
        else:
            positions = g.map("Add", start, g.arange(size, start.dtype))
            x = g.op("Gather", [x, positions], _replace_axis(x.shape, axis, size), axis=axis)
    return x


def _gather(
    g: Graph,
    out: Value,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Value:
    """Cuts one window of `slice_sizes` out of x for each vector in `indices`, `[*grid, indexed axes]`."""
    numbers, grid = dimension_numbers, indices.shape[:-1]
    indices = widen(g, indices)
    if x.empty:
        raise Unsupported("on an empty array")

    starts: dict[int, Value] = {}  # by axis of x; each broadcasts to the grid
    in_bounds: list[Value] = []
    constant_indices = constant_array(indices)
    for column, axis in enumerate(numbers.start_index_map):
        if constant_indices is None:
            requested = g.reshape(g.slice(indices, len(grid), column, 1), grid)
        else:
            requested = g.constant(constant_indices[..., column])
        starts[axis] = _clamp_start(g, requested, x.shape[axis], slice_sizes[axis])
        if mode == lax.GatherScatterMode.FILL_OR_DROP and starts[axis] is not requested:
            in_bounds.append(equal(g, starts[axis], requested))
    for axis, grid_axis in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        starts[axis] = _place_axes(g, g.arange(grid[grid_axis], indices.dtype), [grid_axis], len(grid))

    # Where every window starts at the same known place, as in x[:, a:b], a Slice does it.
    for axis, size in enumerate(slice_sizes):
        constant_start = constant_array(starts[axis]) if axis in starts else np.zeros(1, int)
        if size == x.shape[axis] or (
            constant_start is not None and (constant_start == constant_start.flat[0]).all()
        ):
            x = g.slice(x, axis, 0 if constant_start is None else int(constant_start.flat[0]), size)
            starts.pop(axis, None)

    windows = _gather_windows(g, x, starts, grid, slice_sizes)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    windows = g.reshape(windows, (*grid, *(n for axis, n in enumerate(slice_sizes) if axis not in dropped)))
    grid_axes = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims]
    result = g.transpose(windows, np.argsort([*grid_axes, *numbers.offset_dims]).tolist())
    for condition in in_bounds:
        result = where(
            g, _place_axes(g, condition, grid_axes, out.ndim), result, g.constant(fill_value, out.dtype)
        )
    return result


def _gather_windows(g: Graph, x: Value, starts: dict[int, Value], grid: Shape, sizes: Shape) -> Value:
    """Returns the windows `[*grid, *sizes]` of an x that is already cut to size on axes without a start."""
    if not starts:
        return g.expand(x, (*grid, *sizes))
    axes = sorted(starts)
    rest = [axis for axis in range(x.ndim) if axis not in starts]
    ndim = len(grid) + len(axes)

    # Number the cells of the indexed axes in row-major order, so that one Gather serves for them all.
    cells = None  # [*grid, *window]
    for place, axis in enumerate(axes, len(grid)):
        index = _place_axes(g, starts[axis], range(len(grid)), ndim)
        if sizes[axis] != 1:
            index = g.map("Add", index, _place_axes(g, g.arange(sizes[axis], index.dtype), [place], ndim))
        if cells is not None:
            stride = g.cast(g.reshape(g.dim(x.shape[axis]), ()), index.dtype)
            index = g.map("Add", g.map("Mul", cells, stride), index)
        cells = index
    assert cells is not None
    window = tuple(sizes[axis] for axis in axes)
    cells = g.reshape(g.expand(cells, (*grid, *window)), (*grid, *(size for size in window if size != 1)))

    rest_shape = tuple(x.shape[axis] for axis in rest)
    rows = g.reshape(g.transpose(x, axes + rest), (math.prod(x.shape[axis] for axis in axes), *rest_shape))
    taken = g.reshape(
        g.op("Gather", [rows, cells], (*cells.shape, *rest_shape)), (*grid, *window, *rest_shape)
    )
    return g.transpose(taken, [*range(len(grid)), *(len(grid) + np.argsort(axes + rest))])


def _identity(g: Graph, out: Value, *inputs: Value, **_: Any) -> list[Value]:
    return list(inputs)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"),
        _identity,
    ),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda g, out, *parts, dimension: g.concat(parts, dimension),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda g, out, x, **_: g.reshape(x, out.shape),
    "stack": lambda g, out, *parts, axis: stack(g, parts, axis),
    "tile": lambda g, out, x, *, reps: g.op("Tile", [x, g.dims(reps)], out.shape),
    "transpose": lambda g, out, x, *, permutation, **_: g.transpose(x, permutation),
    "unstack": lambda g, out, x, *, axis: unstack(g, x, axis),
}
