"""Which observations are images, and where their channels lie."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.config.network import NetworkConfig
from ppo_jax.errors import UsageError

NATURE_MIN_SIDE = 36  # what its three unpadded convolutions reduce to one pixel

_MIN_SIDE = 5  # on a smaller board a 3 x 3 window sees most of it, and a dense layer does as well
_GRID_SIDE = 16  # up to here, bytes are more often the codes of a grid world's cells than colours


@dataclass(frozen=True)
class Image:
    """An observation leaf that is read as a picture. Stacked frames count as more channels.

    Attributes:
        shape: The leaf's own.
        top: The axis of its rows. Its columns are the next.
    """

    shape: tuple[int, ...]
    top: int

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[self.top : self.top + 2]

    @property
    def per_channel(self) -> tuple[int, ...]:
        """The shape of a statistic that all pixels of a channel share."""
        return (*self.shape[: self.top], 1, 1, *self.shape[self.top + 2 :])

    def channels_last(self, x: jax.Array) -> jax.Array:
        """`[batch, *shape]` as `[batch, height, width, channels]`."""
        x = jax.numpy.moveaxis(x, (self.top + 1, self.top + 2), (1, 2))
        return x.reshape(x.shape[0], *self.sides, math.prod(self.per_channel))


def find_images(leaves: dict[str, spaces.Leaf], config: NetworkConfig) -> dict[str, Image]:
    if config.cnn == "none":
        return {}
    images = {name: image for name, leaf in leaves.items() if (image := _as_image(leaf, config))}
    if config.cnn != "auto" and not images:
        found = ", ".join(f"{name} has shape {leaf.shape}" for name, leaf in list(leaves.items())[:8])
        raise UsageError(
            f"network.cnn={config.cnn} needs an image, which is a Box of 2 to 4 axes, but {found}. "
            "Leave network.cnn out."
        )
    for name, image in images.items():
        if config.cnn == "nature" and min(image.sides) < NATURE_MIN_SIDE:
            raise UsageError(
                f"network.cnn=nature needs {NATURE_MIN_SIDE} pixels a side, but {name} is "
                f"{image.sides[0]} x {image.sides[1]}. Use network.cnn=small, or check network.channels."
            )
    return images


def stays_in_bytes(leaf: spaces.Leaf, image: Image, normalize: bool) -> bool:
    """Whether an image reaches the networks as uint8, to be divided by 255 a minibatch at a time."""
    return _is_bytes(leaf) and (min(image.sides) > _GRID_SIDE or not normalize)


def _is_bytes(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())


def _as_image(leaf: spaces.Leaf, config: NetworkConfig) -> Image | None:
    if not isinstance(leaf, Box | MultiBinary) or not 2 <= len(leaf.shape) <= 4:
        return None
    shape = tuple(map(int, leaf.shape))
    if len(shape) == 2:
        image = Image(shape, 0)
        # Most matrices are a history of vectors or a list of objects, where neighbours mean nothing.
        likely = _is_bytes(leaf) and min(shape) > _GRID_SIDE
    else:
        first = _channels_first(*shape[-3:]) if config.channels == "auto" else config.channels == "first"
        image = Image(shape, len(shape) - (2 if first else 3))
        likely = min(image.sides) >= _MIN_SIDE
    return image if likely or config.cnn != "auto" else None


def _channels_first(first: int, middle: int, last: int) -> bool:
    """Two equal neighbours are the sides of a square. Otherwise the channels are the shorter end."""
    return first != middle and (middle == last or first < last)
