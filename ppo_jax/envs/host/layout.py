"""Named arrays laid end to end as 32-bit words, so that one copy or one argument moves them all."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

Shapes = Mapping[str, tuple[tuple[int, ...], DTypeLike]]


class Field(NamedTuple):
    words: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout:
    """Dtypes take one byte or four. A layout that begins with another's fields has them in the same place."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = dict(shapes)
        self.fields: dict[str, Field] = {}
        self.size = 0
        for name, (shape, dtype) in shapes.items():
            words = -(-math.prod(shape) * np.dtype(dtype).itemsize // 4)
            self.fields[name] = Field(slice(self.size, self.size + words), shape, np.dtype(dtype))
            self.size += words

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, self.size), np.uint32)

    def views(self, words: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays in `[..., size]`, each `[..., *shape]`. Writing to them writes to `words`."""
        return {
            name: words[..., span].view(dtype)[..., : math.prod(shape)].reshape(*words.shape[:-1], *shape)
            for name, (span, shape, dtype) in self.fields.items()
        }
