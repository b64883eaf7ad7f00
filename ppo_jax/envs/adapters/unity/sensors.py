"""Decodes the observations of a Unity agent's sensors. An image always becomes channels first."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from ppo_jax.envs.adapters.unity.messages import PNG
from ppo_jax.envs.adapters.unity.options import ImageFormat
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.errors import UsageError

MAX_VALUES = 2**24  # in one observation of one sensor

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TRANSLATIONAL = 2  # the kind of an image's height and width
_VARIABLE_SIZE = 4  # the kind of a buffer sensor's slots
_GOAL_SIGNAL = 1  # a kind of observation


class Sensor:
    """The layout of one of an agent's observations, as the first of them showed it.

    It gives the values that the game feeds a model, unless `raw_images` is set.

    Attributes:
        space: uint8 for a PNG, and otherwise float32.
        is_buffer, is_goal: Whether it is a list of objects, and whether it is a goal signal.
        misreading: With `raw_images`, how its values differ from those: `interleaved`, `dimmed` or `unknown`.
    """

    def __init__(self, observation: Any, images: ImageFormat) -> None:
        shape, self.is_png = tuple(observation.shape), observation.compression == PNG
        self.name = observation.name or "without a name"
        if not (1 <= len(shape) <= 3 and min(shape) > 0) or (self.is_png and len(shape) != 3):
            raise EnvApiError(f"sent the sensor {self.name} with the shape {shape}, which no sensor has")
        if math.prod(shape) > MAX_VALUES:
            raise EnvApiError(
                f"sent the sensor {self.name} with {math.prod(shape):,} values. The limit is {MAX_VALUES:,}"
            )
        self.is_buffer = len(shape) == 2 and observation.axis_kinds[:1] == [_VARIABLE_SIZE]
        self.is_goal = observation.kind == _GOAL_SIGNAL
        self._declared_shape = shape
        self._is_interleaved = len(shape) == 3 and not self._is_channels_first(
            observation, images.channels_first
        )
        shape = (shape[2], *shape[:2]) if self._is_interleaved else shape
        self.space = Box(0, 255, shape, np.uint8) if self.is_png else Box(-np.inf, np.inf, shape, np.float32)
        self.misreading: str | None = None
        self._is_grid: bool | None = False
        if self.is_png and len(self._targets(observation)) == 3 * shape[0]:  # a PNG for each channel
            self._is_grid = images.is_grid(self.name)
            if images.options.raw_images:
                self.misreading, self._is_grid = "dimmed" if self._is_grid else None, False
        elif (
            not (self.is_png or self._is_interleaved) and len(shape) == 3 and 1 < shape[0] < math.prod(shape)
        ):
            self._choose_order(images)

    def _choose_order(self, images: ImageFormat) -> None:
        """Decides how to read uncompressed values that are declared channels first."""
        if images.options.raw_images:
            self.misreading = None if images.pixel_order == "planar" else images.pixel_order or "unknown"
        elif images.pixel_order is None:
            raise UsageError(f"The sensor {self.name} sends uncompressed images, and {images.how_to_tell}.")
        else:
            self._is_interleaved = images.pixel_order == "interleaved"

    def _is_channels_first(self, observation: Any, default: bool) -> bool:
        shape, kinds = self._declared_shape, list(observation.axis_kinds)
        if len(kinds) == 3 and kinds.count(_TRANSLATIONAL) == 2:
            return kinds[0] != _TRANSLATIONAL
        if self.is_png and shape[:2] != shape[1:]:
            return self._open(observation.pngs).size == (shape[2], shape[1])
        return default

    def decode(self, observations: Sequence[Any]) -> np.ndarray:
        """Returns several agents' observations, `[agents, *space.shape]`."""
        if self.is_png:
            return np.stack([self._decode_pngs(observation) for observation in observations])
        parts, size = [observation.floats.data for observation in observations], math.prod(self.space.shape)
        if wrong := set(map(len, parts)) - {4 * size}:
            raise EnvApiError(
                f"sent {wrong.pop() // 4:,} values for the sensor {self.name}, which has {size:,}"
            )
        values, shape = np.frombuffer(b"".join(parts), "<f4"), self.space.shape
        if self._is_interleaved:
            return np.moveaxis(values.reshape(-1, *shape[1:], shape[0]), 3, 1)
        return values.reshape(-1, *shape)

    def _open(self, data: bytes) -> Image.Image:
        try:
            return Image.open(io.BytesIO(data), formats=["PNG"])
        except (OSError, ValueError, Image.DecompressionBombError):
            raise EnvApiError(
                f"sent an image for the sensor {self.name} that is not a PNG of its size"
            ) from None

    def _targets(self, observation: Any) -> list[int]:
        """Returns the sensor's channel for each channel of its PNGs, or -1."""
        channels = self.space.shape[0]
        return list(observation.channel_map) or ([0, 0, 0] if channels == 1 else list(range(channels)))

    def _decode_pngs(self, observation: Any) -> np.ndarray:
        """Decodes RGB images that lie end to end, and gathers their channels into the sensor's."""
        (channels, height, width), targets = self.space.shape, self._targets(observation)
        files = _split_pngs(observation.pngs)
        if not 0 < len(files) <= channels:
            raise EnvApiError(f"sent {len(files)} PNGs for the {channels} channels of the sensor {self.name}")
        planes = []
        for image in map(self._open, files):
            if image.size != (width, height):
                raise EnvApiError(
                    f"sent an image of {image.width} x {image.height} for the sensor {self.name}, which is "
                    f"{width} x {height}" + ". A grid sensor must be square" * (image.size == (height, width))
                )
            try:
                planes += list(np.moveaxis(np.asarray(image.convert("RGB")), 2, 0))
            except (OSError, ValueError, SyntaxError):
                raise EnvApiError(f"sent a damaged PNG for the sensor {self.name}") from None
        if self.name.startswith("StackingSensor") and not np.any(planes[:3]):
            # Until 4.1, a frame from before the episode is one black PNG, however many channels it has.
            planes = planes[:1] * (len(targets) - len(planes)) + planes
        if len(targets) > len(planes) or set(targets) - {-1} != set(range(channels)):
            raise EnvApiError(
                f"sent images that do not fill the {channels} channels of the sensor {self.name}"
            )
        sources = [[planes[i] for i, target in enumerate(targets) if target == c] for c in range(channels)]
        return np.stack([x[0] if len(x) == 1 else self._one_channel(x) for x in sources])

    def _one_channel(self, colours: Sequence[np.ndarray]) -> np.ndarray:
        """Returns a grey camera's mean of red, green and blue. A grid sensor fills only the red."""
        if self._is_grid is None and np.any(colours[1:]):
            self._is_grid = False
        elif self._is_grid is None and np.any(colours[0]):
            raise UsageError(
                f"The sensor {self.name} has one channel and sends pictures that are all red. If it is a "
                f"grid sensor, set env.kwargs.grid_sensors=[{self.name}]. If it is a camera, set it to []."
            )
        return colours[0] if self._is_grid else np.rint(np.mean(colours, 0)).astype(np.uint8)


def _split_pngs(data: bytes) -> list[bytes]:
    """Returns the files that lie end to end in `data`, by following their chunks."""
    files, start = [], 0
    while data.startswith(_PNG_SIGNATURE, start):
        end, kind = start + len(_PNG_SIGNATURE), b""
        while kind != b"IEND" and end < len(data):
            kind, end = data[end + 4 : end + 8], end + 12 + int.from_bytes(data[end : end + 4])
        files.append(data[start:end])
        start = end
    return files
