"""The rules for matrix products, convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from ppo_jax.export.lowering.graph import Graph, Unsupported, Value, is_static
from ppo_jax.export.lowering.rules.math import widen
from ppo_jax.export.lowering.rules.shape import pad


def _merge_axes(g: Graph, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Transposes and reshapes x so that each group of its axes becomes one axis."""
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    return g.reshape(g.transpose(x, [axis for group in groups for axis in group]), shape)


def _dot_general(g: Graph, out: Value, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    # `precision` is ignored: the model always multiplies in full float32.
    if x.empty:
        return g.full(out.shape, 0, out.dtype)
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    # Against a plain matrix, MatMul takes any number of leading axes as they are.
    rows = [[axis] for axis in x_free] if x_free and not x_batch else [x_free]
    x = _merge_axes(g, widen(g, g.cast(x, out.dtype)), [*([axis] for axis in x_batch), *rows, x_summed])
    y = _merge_axes(g, widen(g, g.cast(y, out.dtype)), [*([axis] for axis in y_batch), y_summed, y_free])
    product = g.op("MatMul", [x, y], (*x.shape[:-1], y.shape[-1]))
    return g.cast(g.reshape(product, out.shape), out.dtype)


def _check_window(out: Value, sizes: Sequence[Any], most_axes: int) -> None:
    if out.dtype != np.float32:
        raise Unsupported(f"on {out.dtype}")
    if not 1 <= len(sizes) <= most_axes:
        raise Unsupported(f"over {len(sizes)} axes (it takes 1 to {most_axes})")
    if not is_static(*sizes):
        raise Unsupported("along the batch axis")


def _onnx_pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Returns padding in ONNX's order: all the low widths, then all the high ones."""
    return [int(widths[side]) for side in (0, 1) for widths in padding]


def _conv(
    g: Graph,
    out: Value,
    x: Value,
    kernel: Value,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Value:
    x = g.transpose(g.cast(x, out.dtype), dimension_numbers.lhs_spec)  # [batch, channels, *space]
    kernel = g.transpose(g.cast(kernel, out.dtype), dimension_numbers.rhs_spec)  # [out, in, *space]
    _check_window(out, x.shape[2:], most_axes=3)
    if batch_group_count != 1:
        raise Unsupported(f"with batch_group_count={batch_group_count}")
    # Conv can neither crop nor dilate its input, as a transposed convolution needs, so `pad` does both.
    spatial = [
        (min(low, 0), min(high, 0), n - 1) for (low, high), n in zip(padding, lhs_dilation, strict=True)
    ]
    x = pad(g, x, g.constant(0, x.dtype), [(0, 0, 0), (0, 0, 0), *spatial])
    result = g.op(
        "Conv",
        [x, kernel],
        tuple(out.shape[axis] for axis in dimension_numbers.out_spec),
        kernel_shape=list(kernel.shape[2:]),
        strides=list(window_strides),
        pads=[max(width, 0) for width in _onnx_pads(padding)],
        dilations=list(rhs_dilation),
        group=feature_group_count,
    )
    return g.transpose(result, np.argsort(dimension_numbers.out_spec).tolist())


def _pool(
    op: str,
    g: Graph,
    out: Value,
    x: Value,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Value:
    if any(n != 1 for n in (*base_dilation, *window_dilation)):
        raise Unsupported("with dilation")
    windows = list(zip(window_dimensions, window_strides, padding, strict=True))
    pooled_axes = [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0))]
    if not pooled_axes:
        return x
    _check_window(out, [x.shape[axis] for axis in pooled_axes], most_axes=3)
    if not all(0 <= width < size for size, _, widths in windows for width in widths):
        raise Unsupported("with padding that is negative, or as wide as its window")

    other_axes = [axis for axis in range(x.ndim) if axis not in pooled_axes]  # as batch and channels
    x = _merge_axes(g, x, [other_axes[:1], other_axes[1:], *([axis] for axis in pooled_axes)])
    kernel = [window_dimensions[axis] for axis in pooled_axes]
    pads = [padding[axis] for axis in pooled_axes]
    if op == "AveragePool":  # Unity's engine ignores count_include_pad, so the zeros are added here
        x = pad(g, x, g.constant(0, x.dtype), [(0, 0, 0), (0, 0, 0), *((low, high, 0) for low, high in pads)])
        pads = [(0, 0)] * len(pads)
    pool = partial(
        g.op,
        op,
        [x],
        (*x.shape[:2], *(out.shape[axis] for axis in pooled_axes)),
        kernel_shape=kernel,
        strides=[window_strides[axis] for axis in pooled_axes],
        pads=_onnx_pads(pads),
    )
    result = pool() if op == "MaxPool" else g.map("Mul", pool(), math.prod(kernel))
    result = g.reshape(result, tuple(out.shape[axis] for axis in other_axes + pooled_axes))
    return g.transpose(result, np.argsort(other_axes + pooled_axes).tolist())


def _min_pool(g: Graph, out: Value, x: Value, **params: Any) -> Value:
    return g.map("Neg", _pool("MaxPool", g, out, g.map("Neg", x), **params))


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _conv,
    "dot_general": _dot_general,
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_min": _min_pool,
    "reduce_window_sum": partial(_pool, "AveragePool"),
}
