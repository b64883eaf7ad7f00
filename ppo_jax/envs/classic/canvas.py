"""Draws anti-aliased shapes in world coordinates, for the built-in envs' pictures."""

import numpy as np
from numpy.typing import ArrayLike

Color = tuple[int, int, int]

WIDTH, HEIGHT = 600, 400

OFF_WHITE: Color = (247, 245, 240)
LIGHT_GREY: Color = (226, 224, 218)
DARK_GREY: Color = (45, 52, 66)
BLUE: Color = (58, 110, 190)
ORANGE: Color = (238, 140, 58)
RED: Color = (214, 78, 70)
GREEN: Color = (86, 160, 112)
LIGHT_GREEN: Color = (200, 224, 198)

_OVERSAMPLING = 4


def direction(angle: ArrayLike) -> np.ndarray:
    """Returns unit vectors `[..., 2]`, at angles counterclockwise from the x axis."""
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1)


class Canvas:
    """A picture around `centre` that is `span` world units wide. Up is +y."""

    def __init__(self, centre: tuple[float, float], span: float) -> None:
        from PIL import Image  # training never draws, so it does not pay for the import

        self._image = Image.new("RGB", (WIDTH, HEIGHT), OFF_WHITE)
        self._centre = np.array(centre)
        self._scale = np.array([1, -1]) * WIDTH / span

    def polygon(self, points: ArrayLike, color: Color) -> None:
        """Fills the outline through `points`, `[n, 2]`."""
        from PIL import Image, ImageDraw

        size = np.array([WIDTH, HEIGHT])
        pixels = (np.asarray(points, float) - self._centre) * self._scale + size / 2
        low = np.clip(np.floor(pixels.min(0)), 0, size).astype(int)
        high = np.clip(np.ceil(pixels.max(0)), 0, size).astype(int)
        if (high <= low).any():
            return
        # Pillow draws hard edges. Oversampling only the shape's bounding box smooths them cheaply.
        mask = Image.new("L", tuple(((high - low) * _OVERSAMPLING).tolist()))
        ImageDraw.Draw(mask).polygon(((pixels - low) * _OVERSAMPLING).ravel().tolist(), fill=255)
        self._image.paste(color, tuple(low.tolist()), mask.reduce(_OVERSAMPLING))

    def line(self, start: ArrayLike, end: ArrayLike, radius: float, color: Color) -> None:
        """Draws a thick line with round ends."""
        start, end = np.asarray(start), np.asarray(end)
        across, up = end - start
        cap = radius * direction(np.arctan2(up, across) + np.linspace(-np.pi / 2, np.pi / 2, 20))
        self.polygon(np.concatenate([end + cap, start - cap]), color)

    def disc(self, centre: ArrayLike, radius: float, color: Color) -> None:
        self.line(centre, centre, radius, color)

    def curve(self, path: np.ndarray, radius: float, color: Color) -> None:
        """Draws a thick curve along `path`, `[n, 2]`."""
        across, up = np.gradient(path, axis=0).T
        normal = radius * direction(np.arctan2(up, across) + np.pi / 2)
        self.polygon(np.concatenate([path + normal, (path - normal)[::-1]]), color)

    def pixels(self) -> np.ndarray:
        """Returns the picture as uint8 `[HEIGHT, WIDTH, 3]`."""
        return np.array(self._image)
