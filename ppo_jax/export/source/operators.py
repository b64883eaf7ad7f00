"""The rules that turn ONNX operators into loops. They cover all that the built-in lowering rules emit.

A rule is `rule(builder, *inputs, **attributes)`, with the names and defaults of opset 15. An operator with an
input or an attribute that its rule does not take is refused.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx

from ppo_jax.export.source.program import BOOL, INT, Untranslatable
from ppo_jax.export.source.tensors import Axis, Builder, Tensor, constant, formula, look_up, positions

Rule = Callable[..., Tensor | tuple[Tensor, ...]]


def _ints(x: Tensor) -> list[int]:
    """Returns a shape, axes or bounds, which ONNX gives as a tensor."""
    if (data := x.data) is None:
        raise Untranslatable("with sizes or axes that depend on the observation")
    return data.ravel().tolist()


def _extreme(dtype: np.dtype, sign: int) -> float:
    """Returns the largest value of a dtype for the sign 1, and the least for -1."""
    if dtype.kind == "f":
        return sign * math.inf
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


def _elementwise(op: str, b: Builder, *operands: Tensor) -> Tensor:
    return b.map(op, *operands)


def _variadic(op: str, b: Builder, *operands: Tensor) -> Tensor:
    return functools.reduce(partial(b.map, op), operands)


def _compare(op: str, b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(op, x, y, dtype=BOOL)


def _mod(b: Builder, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        raise Untranslatable("without fmod=1")
    return b.map("Mod", x, y)


def _cast(b: Builder, x: Tensor, *, to: int) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind not in "biu" and dtype != np.float32:
        raise Untranslatable(f"to {dtype}")
    return x if dtype == x.dtype else b.map("Cast", x, dtype=dtype)


def _shape(b: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(x.shape[start:end], np.int64)


def _reshape(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    sizes = [size or x.shape[axis] for axis, size in enumerate(_ints(shape))]
    rest = math.prod(x.shape) // abs(math.prod(sizes))
    return b.reshape(x, tuple(rest if size == -1 else size for size in sizes))


def _squeeze(b: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dropped = {axis % x.ndim for axis in _ints(axes)} if axes else range(x.ndim)
    return x.transpose([axis for axis, size in enumerate(x.shape) if size > 1 or axis not in dropped])


def _transpose(b: Builder, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.transpose(perm or range(x.ndim)[::-1])


def _expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return b.expand(x, np.broadcast_shapes(x.shape, tuple(_ints(shape))))


def _tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = [(Axis(n, None), Axis(x.shape[axis], axis)) for axis, n in enumerate(_ints(repeats))]
    repeated = b.stored(x).view([axis for pair in pairs for axis in pair])
    return b.reshape(repeated, tuple(copies.size * axis.size for copies, axis in pairs))


def _slice(
    b: Builder,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    for place, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        axis = _ints(axes)[place] % x.ndim if axes else place
        x = x.slice(axis, range(x.shape[axis])[start : end : _ints(steps)[place] if steps else 1])
    return x


def _concat(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    axis, shape, start = axis % parts[0].ndim, list(parts[0].shape), 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = b.empty(tuple(shape), parts[0].dtype)
    for part in parts:
        b.write(whole.slice(axis, range(start, start + part.shape[axis])), part)
        start += part.shape[axis]
    return whole


def _padded(b: Builder, x: Tensor, pads: Sequence[int], fill: Tensor) -> Tensor:
    """Pads the last axes. `pads` has all their low widths, and then all their high ones."""
    if not any(pads):
        return x
    if min(pads) < 0:
        raise Untranslatable("with negative pads")
    lows, highs = np.pad(np.reshape(pads, (2, -1)), ((0, 0), (x.ndim - len(pads) // 2, 0))).tolist()
    shape = tuple(map(sum, zip(lows, x.shape, highs, strict=True)))
    whole = b.write(b.empty(shape, x.dtype, x.order), fill)
    b.write(whole.view([Axis(size, axis) for axis, size in enumerate(x.shape)], dict(enumerate(lows))), x)
    return whole


def _pad(b: Builder, x: Tensor, pads: Tensor, fill: Tensor | None = None) -> Tensor:
    return _padded(b, x, _ints(pads), b.reshape(fill, ()) if fill else constant(0, x.dtype))


def _gather(b: Builder, x: Tensor, rows: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    count, zero, rows = x.shape[axis], constant(0, rows.dtype), b.stored(rows)
    # Negative positions count from the end. ONNX forbids any beyond, and no input may make C read there.
    from_end = b.map("Add", rows, constant(count, rows.dtype))
    rows = b.map("Where", _compare("Less", b, rows, zero), from_end, rows)
    rows = b.stored(b.map("Min", b.map("Max", rows, zero), constant(count - 1, rows.dtype)))
    before, after = range(axis), range(axis + 1, x.ndim)
    table = b.stored(x).transpose([axis, *before, *[None] * rows.ndim, *after])
    rows = rows.transpose([None, *[None] * len(before), *range(rows.ndim), *[None] * len(after)])
    return look_up(table, 0, rows).transpose(range(1, table.ndim))


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose([axis for axis in range(x.ndim) if axis not in axes])


def _reduce(op: str, b: Builder, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    identity = {"Add": 0, "Mul": 1, "Max": _extreme(x.dtype, -1), "Min": _extreme(x.dtype, 1)}[op]
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    result = b.reduce(op, x, axes, identity)
    return result if keepdims else _without(result, axes)


def _reduce_sum(b: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor:
    return _reduce("Add", b, x, axes=_ints(axes) if axes else (), keepdims=keepdims)


def _arg_reduce(beats: str, b: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis, x = axis % x.ndim, b.stored(x)
    best = b.accumulator(x.shape, [axis], constant(0, INT))
    is_better = formula(beats, x, look_up(x, axis, best), dtype=BOOL)
    b.assign(best.broadcast(x.shape), formula("Where", is_better, positions(x.shape, axis), best))
    return b.map("Cast", best if keepdims else _without(best, [axis]), dtype=np.dtype(np.int64))


def _top_k(b: Builder, x: Tensor, k: Tensor, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Ranks each element by how many others come before it. Of equal ones, the earlier comes first."""
    axis, last, x = axis % x.ndim, x.ndim, b.stored(x)
    # Pairs of elements: one along `axis`, and the other along a new last axis.
    along_last = [*(None if i == axis else i for i in range(x.ndim)), axis]
    own, other = x.transpose([*range(x.ndim), None]), x.transpose(along_last)
    pairs = np.broadcast_shapes(own.shape, other.shape)
    is_earlier = _compare("Less", b, positions(pairs, last), positions(pairs, axis))
    is_before = b.map(
        "Where", is_earlier, *(_compare(op, b, other, own) for op in ("GreaterOrEqual", "Greater"))
    )
    ranks = _without(b.reduce("Add", b.map("Cast", is_before, dtype=INT), [last], 0), [last])

    pairs = (*x.shape[:axis], *_ints(k), *pairs[axis + 1 :])
    order = b.accumulator(pairs, [last], constant(0, INT))
    has_rank = formula("Equal", ranks.transpose(along_last), positions(pairs, axis), dtype=BOOL)
    b.assign(order.broadcast(pairs), formula("Where", has_rank, positions(pairs, last), order))
    order = _without(order, [last])
    return look_up(x, axis, order), b.map("Cast", order, dtype=np.dtype(np.int64))


def _cumsum(b: Builder, x: Tensor, along: Tensor, *, reverse: int = 0) -> Tensor:
    axis = _ints(along)[0] % x.ndim
    sums, steps = b.write(b.empty(x.shape, x.dtype), x), range(x.shape[axis])[:: -1 if reverse else 1]
    if len(steps) > 1:
        later = sums.slice(axis, steps[1:])
        b.assign(later, formula("Add", sums.slice(axis, steps[:-1]), later))
    return sums


def _matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if min(x.ndim, y.ndim) < 2:
        raise Untranslatable("on a vector")
    # As `[..., rows, summed, columns]`. The innermost loop then has no running sum, so compilers vectorize
    # it without leave to reorder additions.
    x = b.stored(x).transpose([*range(x.ndim), None])
    y = b.stored(y).transpose([*range(y.ndim - 2), None, y.ndim - 2, y.ndim - 1])
    return _reduce("Add", b, formula("Mul", x, y), axes=[-2], keepdims=0)


def _windows(
    b: Builder,
    x: Tensor,
    fill: float,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int] = (),
) -> Tensor:
    """Returns the windows of images `[batch, channels, *space]`, as `[batch, *places, *window, channels]`."""
    x, places, window = b.stored(_padded(b, x, pads, constant(fill, x.dtype))), [], []
    for i, size in enumerate(kernel_shape):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        places.append(Axis((x.shape[2 + i] - (size - 1) * dilation - 1) // stride + 1, 2 + i, stride))
        window.append(Axis(size, 2 + i, dilation))
    return x.view([Axis(x.shape[0], 0), *places, *window, Axis(x.shape[1], 1)])


def _channels_first(x: Tensor) -> Tensor:
    return x.transpose([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _conv(
    b: Builder,
    x: Tensor,
    kernel: Tensor,
    *,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    group: int = 1,
) -> Tensor:
    outputs, inputs, *window = kernel.shape
    n = len(window)
    x = _windows(b, x, 0, kernel_shape=window, pads=pads, strides=strides, dilations=dilations)
    # Both as `[..., *window, groups, a group's inputs, a group's outputs]`.
    x = b.reshape(x, (*x.shape[:-1], group, inputs, 1))
    kernel = b.reshape(b.stored(kernel), (group, outputs // group, inputs, *window))
    products = formula("Mul", x, kernel.transpose([*range(3, 3 + n), 0, 2, 1]))
    sums = _reduce("Add", b, products, axes=[*range(1 + n, 1 + 2 * n), -2], keepdims=0)
    return _channels_first(b.reshape(sums, (*sums.shape[:-2], outputs)))


def _max_pool(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    x = _windows(b, x, _extreme(x.dtype, -1), kernel_shape=kernel_shape, pads=pads, strides=strides)
    return _channels_first(_reduce("Max", b, x, axes=range(-1 - len(kernel_shape), -1), keepdims=0))


def _average_pool(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if any(pads):
        raise Untranslatable("with pads")
    x = _windows(b, x, 0, kernel_shape=kernel_shape, pads=pads, strides=strides)
    sums = _reduce("Add", b, x, axes=range(-1 - len(kernel_shape), -1), keepdims=0)
    return b.map("Div", _channels_first(sums), constant(math.prod(kernel_shape), x.dtype))


# They copy nothing, so they are applied even to constants.
VIEWS: dict[str, Rule] = {
    "Expand": _expand,
    "Identity": lambda b, x: x,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
}

_ELEMENTWISE = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Mul Neg Not Or Pow "
    "Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where Xor"
)
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")

RULES: dict[str, Rule] = {
    **VIEWS,
    **{op: partial(_elementwise, op) for op in _ELEMENTWISE.split()},
    **{op: partial(_compare, op) for op in COMPARISONS},
    "ArgMax": partial(_arg_reduce, "Greater"),
    "ArgMin": partial(_arg_reduce, "Less"),
    "AveragePool": _average_pool,
    "Cast": _cast,
    "Concat": _concat,
    "Conv": _conv,
    "CumSum": _cumsum,
    "Gather": _gather,
    "MatMul": _matmul,
    "Max": partial(_variadic, "Max"),
    "MaxPool": _max_pool,
    "Min": partial(_variadic, "Min"),
    "Mod": _mod,
    "Pad": _pad,
    "ReduceMax": partial(_reduce, "Max"),
    "ReduceMin": partial(_reduce, "Min"),
    "ReduceProd": partial(_reduce, "Mul"),
    "ReduceSum": _reduce_sum,
    "Tile": _tile,
    "TopK": _top_k,
}
