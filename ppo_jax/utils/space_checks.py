"""Names the values that do not fit a leaf of a space, wherever they come from. It needs no jax.

A check takes values `[..., *leaf.shape]` in their original dtype, since a cast hides the mistake. It
returns None, or a phrase that can follow "gave" or "has", and then a sentence with the way out.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces

_FLOAT32_MAX = float(np.finfo(np.float32).max)
ROUNDING = 1e-6  # the share of a bound by which float32 arithmetic may pass it, as in a unit vector


def invalid_value(leaf: spaces.Leaf, values: Any, name: str) -> str | None:
    """Describes the first value that the leaf cannot hold: text, NaN, or one that a cast would change."""
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        return f"{name} = {values.tolist()!r:.60}, which is not a number. Its space is {_brief(leaf)}"
    if values.dtype.kind == "f" and not (finite := np.abs(values, dtype=float) <= _FLOAT32_MAX).all():
        return f"{_first(~finite, leaf, values, name)}. Look for a division by zero or an overflow"
    if spaces.dtype_of(leaf).kind == "f":
        return None
    low, high = (0, 255) if isinstance(leaf, Box) else bounds(leaf)
    if values.dtype.kind == "f" and (fractional := values != np.round(values)).any():
        scale = "Scale the values to 0..255 and round them" if isinstance(leaf, Box) else "Give whole numbers"
        return (
            f"{_first(fractional, leaf, values, name)}, and its space, {_brief(leaf)}, holds whole numbers. "
            f"{scale}, or make the space a float32 Box"
        )
    if (outside := (values < low) | (values > high)).any():
        return f"{first_outside(outside, leaf, values, name)}. Correct the value or the space"
    return None


def out_of_bounds(leaf: spaces.Leaf, values: Any, name: str) -> str | None:
    """Describes the first value past the bounds of a Box, or between its integers. It can still be used."""
    if not isinstance(leaf, Box):
        return None
    values = np.asarray(values)
    if leaf.low.dtype.kind in "iu" and values.dtype.kind == "f" and (fraction := values % 1 > 0).any():
        return f"{first_outside(fraction, leaf, values, name)}. Make that float32"
    if not (outside := past_bounds(leaf, values)).any():
        return None
    return f"{first_outside(outside, leaf, values, name)}. Widen the space"


def past_bounds(leaf: spaces.Leaf, values: np.ndarray, rounding: float = ROUNDING) -> np.ndarray:
    """Returns which values lie further past their bounds than `rounding` explains."""
    low, high = rounded_bounds(leaf, rounding)
    return (values < low) | (values > high)


def rounded_bounds(leaf: spaces.Leaf, rounding: float = ROUNDING) -> tuple[np.ndarray, np.ndarray]:
    """Returns a leaf's bounds. Those of floats are wider, by `rounding` times the larger of the two."""
    low, high = bounds(leaf)
    if low.dtype.kind != "f":
        return low, high
    sizes = np.abs([low, high], dtype=float)
    margin = rounding * np.where(sizes < spaces.NO_BOUND, sizes, 0).max(0)
    return low - margin, high + margin


def invalid_mask(mask: Any) -> str | None:
    """Describes the first entry of an action mask that is neither 0 nor 1."""
    mask = np.asarray(mask)
    if mask.dtype == bool or not (other := (mask != 0) & (mask != 1)).any():
        return None
    return (
        f"an action mask with the value {mask[other].tolist()[0]!r:.60}. "
        "Give 1 or True for each allowed choice, and 0 or False for each other"
    )


def bounds(leaf: spaces.Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest value of each element, in the leaf's shape."""
    if isinstance(leaf, Box):
        return leaf.low, leaf.high
    counts, starts = (x.reshape(leaf.shape or ()) for x in spaces.choices(leaf))
    return starts, starts + counts - 1


def first_outside(bad: np.ndarray, leaf: spaces.Leaf, values: np.ndarray, name: str) -> str:
    """Describes the first bad value as lying outside the leaf, with no way out."""
    return f"{_first(bad, leaf, values, name)}, outside its space, {_brief(leaf)}"


def _first(bad: np.ndarray, leaf: spaces.Leaf, values: np.ndarray, name: str) -> str:
    """Returns `name[index] = value` for the first bad value, with the index inside the leaf."""
    position = np.unravel_index(bad.argmax(), bad.shape)
    inside = position[len(position) - len(leaf.shape or ()) :]
    return f"{name}{[int(i) for i in inside] if inside else ''} = {values[position]!s}"


def _brief(leaf: spaces.Leaf) -> str:
    """Returns a leaf as text of one short line, where Gymnasium prints every bound."""
    if isinstance(leaf, Box) and leaf.low.size > 4:
        return f"Box({leaf.low.min():g}, {leaf.high.max():g}, {leaf.shape}, {leaf.dtype})"
    return " ".join(str(leaf).split())[:120]
