"""The stand-in Unity game's sensors, laid out as each version of com.unity.ml-agents lays them out.

| Version | Declares | Uncompressed values | A model's buffer sensor |
|---|---|---|---|
| 2 | height, width, channels | pixel by pixel | filled in Barracuda's order |
| 3 and the released 4.0.0 | channels, height, width | pixel by pixel | as it is sent |
| later, and checkouts that still say 4.0.0 | channels, height, width | channel by channel | as it is sent |

It imports numpy only where it is needed, so that the game starts quickly.
"""

import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import ndarray

SIDE = 20
# By kind of picture: the sensor's name, its frames, and the channels of a frame.
PICTURES = {
    "camera": ("Camera", 1, 3),
    "grey-stack": ("StackingSensor_size3_CameraSensor", 3, 1),
    "grid": ("GridSensor-OneHot", 1, 4),
    "one-tag-grid": ("GridSensor-OneHot", 1, 1),
    "grid-stack": ("StackingSensor_size2_GridSensor-OneHot", 2, 4),
}


class Package(NamedTuple):
    """A version of com.unity.ml-agents. A `checkout` is from git, after that version's release."""

    version: str
    checkout: bool = False

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*map(int, self.version.partition("-")[0].split(".")), int(self.checkout))

    @property
    def has_barracuda(self) -> bool:
        return self.numbers < (3,)


@dataclass
class Sent:
    """An observation as a message holds it."""

    shape: list[int]
    axis_kinds: list[int]
    floats: list[float] = field(default_factory=list)
    pngs: bytes = b""
    channel_map: list[int] = field(default_factory=list)
    is_goal: bool = False


@dataclass
class Vector:
    """A vector sensor, or with two axes a buffer sensor."""

    name: str
    shape: list[int]
    values: list[float]
    is_goal: bool = False

    def sent(self, package: Package) -> Sent:
        return Sent(self.shape, [4, 1][-len(self.shape) :], self.values, is_goal=self.is_goal)

    def fed(self, package: Package) -> "ndarray":
        """Returns what the game feeds a model."""
        import numpy as np

        return np.reshape(self.values, self.shape, order="F" if package.has_barracuda else "C")


@dataclass
class Picture:
    """A camera or a grid sensor that shows a cue. Frames from before the episode are empty."""

    kind: str
    cue: int
    is_first: bool
    is_compressed: bool

    @property
    def name(self) -> str:
        return PICTURES[self.kind][0]

    def fed(self, package: Package) -> "ndarray":
        """Returns what the game feeds a model: `[channels, height, width]` in every version."""
        import numpy as np

        _, frames, channels = PICTURES[self.kind]
        values = np.zeros((frames, channels, SIDE, SIDE))
        if channels > 1:
            values[:, self.cue] = 1
        else:
            values[:, 0, self.cue :: 3] = 1
        values[:, :, 0, 1] = 0.2  # so that height and width cannot be swapped unseen
        values[: (frames - 1) * self.is_first] = 0
        return values.reshape(-1, SIDE, SIDE)

    def sent(self, package: Package) -> Sent:
        values = self.fed(package)
        by_pixel = values.transpose(1, 2, 0)
        shape, kinds = (by_pixel.shape, [2, 2, 1]) if package.has_barracuda else (values.shape, [1, 2, 2])
        if not self.is_compressed:
            is_planar = package.numbers > (4, 0, 0, 0)
            return Sent(list(shape), kinds, (values if is_planar else by_pixel).ravel().tolist())
        _, frames, channels = PICTURES[self.kind]
        pngs, channel_map = b"", []
        for index, frame in enumerate(values.reshape(frames, channels, SIDE, SIDE)):
            planes = list(frame)
            if self.kind == "grey-stack":  # a grey camera sends colours, whose mean is its value
                planes *= 3
            elif not frame.any() and package.numbers < (4, 1):  # an empty frame is one PNG
                planes = planes[:3]
            planes += [0 * frame[0]] * (-len(planes) % 3)
            pngs += b"".join(_png(planes[first : first + 3]) for first in range(0, len(planes), 3))
            targets = [index * channels + c for c in ([0] * 3 if channels == 1 else range(channels))]
            channel_map += targets + [-1] * (-len(targets) % 3)
        return Sent(list(shape), kinds, pngs=pngs, channel_map=channel_map if frames > 1 else [])


def _png(colours: "list[ndarray]") -> bytes:
    import numpy as np
    from PIL import Image

    Image.fromarray(np.rint(255 * np.dstack(colours)).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
