"""Describes the leaves of a policy's spaces as parts: rows of values that have weights of their own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.policy.preprocessing import Featurizer


class Element(NamedTuple):
    """One value of a part, or one choice of a discrete value."""

    leaf: str
    place: int  # in the flattened part
    choice: int | None = None  # as the env writes it


@dataclass(frozen=True)
class Part:
    """A leaf of a space. The values of an image are its channels, and those of a list an object's features.

    Attributes:
        shape: Of its values. It broadcasts to the leaf's.
        reading: What else weights depend on, in words, such as the size of an image.
    """

    name: str
    leaf: spaces.Leaf
    kind: Literal["numbers", "choices", "image", "list of objects"]
    shape: tuple[int, ...]
    reading: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def choices(self) -> list[range]:
        """Returns those of each value, for a part of that kind."""
        assert not isinstance(self.leaf, Box)
        counts, starts = spaces.choices(self.leaf)
        return [range(start, start + n) for n, start in zip(counts.tolist(), starts.tolist(), strict=True)]

    def elements(self) -> list[Element]:
        """Returns them in the order of the network's inputs or outputs."""
        if self.kind != "choices":
            return [Element(self.name, i) for i in range(self.size)]
        return [Element(self.name, i, choice) for i, own in enumerate(self.choices()) for choice in own]

    def statistic_of_each_value(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns where each value has its mean in the leaf's flattened `Moments`, which have `shape`."""
        return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), self.shape).ravel()

    def __str__(self) -> str:
        return (
            spaces.short_text(self.leaf) if not self.reading else f"{self.reading} of shape {self.leaf.shape}"
        )


def plain_parts(leaves: Mapping[str, spaces.Leaf]) -> dict[str, Part]:
    """Returns each leaf as numbers or choices, which is how an action's are read."""
    return {
        name: Part(name, leaf, "numbers" if isinstance(leaf, Box) else "choices", leaf.shape or ())
        for name, leaf in leaves.items()
    }


def observation_parts(featurize: Featurizer) -> dict[str, Part]:
    parts = plain_parts(featurize.leaves)
    for name, leaf in featurize.leaves.items():
        if image := featurize.images.get(name):
            pixels = "bytes" if name in featurize.uint8_images else "floats"
            reading = f"an image of {' x '.join(map(str, image.sides))} {pixels}"
            reading += f" with rows on axis {image.height_axis}"
            parts[name] = Part(name, leaf, "image", image.per_channel, reading)
        elif name in featurize.entities:
            assert leaf.shape
            parts[name] = Part(name, leaf, "list of objects", (1, leaf.shape[1]), "a list of objects")
        elif isinstance(leaf, MultiBinary):
            parts[name] = Part(name, leaf, "numbers", leaf.shape)
    return parts
