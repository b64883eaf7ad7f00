"""Stores a policy's matrices and kernels as float16 or int8, and restores them to float32.

Only the file is smaller: the graph restores the weights first, and computes in float32. Biases, other vectors
and the normalizers stay as they are, since they take little room and their errors would not average out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.variant import MEAN_TOLERANCES
from ppo_jax.policy.policy import Weights

_INT8_MAX = 127
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class Quantized(NamedTuple):
    """A matrix or a kernel in fewer bits. The field names are in the model's tensor names."""

    values: Any  # float16 or int8 [..., outputs]
    scale: Any = None  # for int8, float32 [outputs]: what one step of `values` is worth


def quantize(weights: Weights, dtype: str) -> Weights:
    """Returns the weights with a `Quantized` of this dtype for each float32 parameter of two or more axes."""

    def quantize_leaf(x: jax.Array) -> Any:
        if not _is_matrix(x):
            return x
        if dtype == "float16":
            return Quantized(x.astype(np.float16))
        largest = jnp.abs(x).max(tuple(range(x.ndim - 1)))
        scale = jnp.where(largest / _INT8_MAX > 0, largest / _INT8_MAX, 1)
        return Quantized(jnp.round(x / scale).astype(np.int8), scale)

    return weights._replace(params=jax.tree.map(quantize_leaf, weights.params))


def dequantize(weights: Weights) -> Weights:
    """Returns float32 weights for the result of `quantize`, whether that holds numpy's arrays or jax's."""

    def restore_leaf(x: Any) -> Any:
        if not isinstance(x, Quantized):
            return x
        values = x.values.astype(np.float32)
        return values if x.scale is None else values * x.scale

    params = jax.tree.map(restore_leaf, weights.params, is_leaf=lambda x: isinstance(x, Quantized))
    return weights._replace(params=params)


def check_range(weights: Weights, dtype: str) -> None:
    """Raises `UsageError` for a weight that `quantize` would turn into infinity."""
    if dtype != "float16":
        return
    for path, x in jax.tree.leaves_with_path(weights.params):
        if _is_matrix(x) and (largest := np.abs(x).max()) > _FLOAT16_MAX:
            raise UsageError(
                f"The weight {jax.tree_util.keystr(path, simple=True, separator='.')} reaches {largest:g}, "
                f"and float16 ends at {_FLOAT16_MAX:g}. Use --weights int8, or leave the flag out."
            )


def output_errors(
    actual: verify.Outputs, expected: verify.Outputs, units: Mapping[str, float], dtype: str
) -> tuple[float, float]:
    """Returns the mean and the largest error that rounding the weights caused, each for its worst output.

    A row's error is its `verify.gap`, on the scale of the whole output. The mean over the rows must be within
    the tolerance of `dtype`, or `verify.WrongModel` is raised. The largest need not: near the boundary
    between two choices, any change of the weights moves a sharp policy's probabilities a long way.

    Args:
        actual, expected, units: As for `verify.parity_error`.
    """
    mean, largest, tolerance = 0.0, 0.0, MEAN_TOLERANCES[dtype]
    for name, unit in verify.float_units(expected, units).items():
        rows = expected[name]
        scale = float(np.abs(rows).max(initial=unit))
        errors = np.array([verify.gap(*pair, scale) for pair in zip(actual[name], rows, strict=True)])
        if not errors.mean() <= tolerance:  # or NaN
            hint = "Use --weights float16" if dtype == "int8" else "Leave --weights out"
            raise verify.WrongModel(
                f"with {dtype} weights its {name} is off by {errors.mean():.2g} on average, and "
                f"{tolerance:g} is allowed. {hint}"
            )
        mean, largest = max(mean, errors.mean()), max(largest, errors.max())
    return mean, largest


def _is_matrix(x: Any) -> bool:
    return x.ndim > 1 and x.size > 0 and x.dtype == np.float32
