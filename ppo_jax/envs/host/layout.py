"""Lays named arrays end to end, as 32-bit words, so that one copy moves them all."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

Shapes = Mapping[str, tuple[tuple[int, ...], DTypeLike]]

_ALIGNMENT = 64  # bytes


class Field(NamedTuple):
    """The place of one array in a `Layout`."""

    words: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout:
    """Places named arrays in a vector of `size` words. Each dtype takes one byte or four.

    A layout that begins with another's fields has them in the same place.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = dict(shapes)
        self.fields: dict[str, Field] = {}
        self.size = 0
        for name, (shape, dtype) in shapes.items():
            words = math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 4)
            self.fields[name] = Field(slice(self.size, self.size + words), shape, np.dtype(dtype))
            self.size += words

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, self.size), np.uint32)

    def views(self, words: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the arrays in `[..., size]`, each `[..., *shape]`. Writing to them writes to `words`."""
        return {
            name: words[..., place].view(dtype)[..., : math.prod(shape)].reshape(*words.shape[:-1], *shape)
            for name, (place, shape, dtype) in self.fields.items()
        }


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns zeros at an address from which XLA reads on a CPU without making a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
