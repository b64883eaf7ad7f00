"""Holds the `env.kwargs` of a Unity game, and what they and its version say of its images."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ppo_jax.config.section import Count, Number
from ppo_jax.envs import unity_package
from ppo_jax.envs.adapters.game import GameOptions
from ppo_jax.envs.unity_package import PixelOrder
from ppo_jax.errors import UsageError

MAX_EDITOR_TIME_SCALE = 100


class UnityOptions(GameOptions):
    """The `env.kwargs` of a Unity game."""

    time_scale: Annotated[Number, Field(ge=1, le=1e38)] | None = None
    num_areas: Count = 1  # for its Training Area Replicator
    grid_sensors: list[str] | None = None
    demo_pixel_order: PixelOrder | None = None


@dataclass(frozen=True)
class ImageFormat:
    """What a game's or a demonstration's messages do not show of their images.

    Attributes:
        channels_first: Whether three axes are channels, height and width, where they have no kinds.
        pixel_order: That of such a sensor's uncompressed values, if it is known.
        how_to_tell: Why it is not known, and which setting decides it.
    """

    options: UnityOptions
    channels_first: bool
    pixel_order: PixelOrder | None
    how_to_tell: str

    @classmethod
    def of_game(cls, options: UnityOptions, package: str) -> "ImageFormat":
        by_version = unity_package.pixel_order(package)
        if (by_version, options.pixel_order) == ("planar", "interleaved"):  # as after an upgrade
            raise UsageError(
                f"env.kwargs.pixel_order is interleaved, and com.unity.ml-agents {package} sends planar "
                "images. Set it to planar."
            )
        return cls(
            options,
            channels_first=package.partition(".")[0] not in ("0", "1", "2"),
            pixel_order=options.pixel_order or by_version,
            how_to_tell=f"the version {package!r:.40} of com.unity.ml-agents does not tell their order. Set "
            "env.kwargs.pixel_order=interleaved for the released 4.0.0, or =planar for "
            f"{unity_package.PLANAR_CHECKOUT}",
        )

    @classmethod
    def of_demonstration(cls, options: UnityOptions) -> "ImageFormat":
        return cls(
            options,
            channels_first=False,  # only older files have no kinds
            pixel_order=options.demo_pixel_order,
            how_to_tell="a .demo file does not tell their order. Set env.kwargs.demo_pixel_order=interleaved "
            "if com.unity.ml-agents 3.0 or 4.0.0 recorded it, or =planar for a later version",
        )

    def is_grid(self, sensor: str) -> bool | None:
        """Returns whether a sensor that sends PNGs is a grid sensor, or None if nothing says."""
        if sensor.endswith("-OneHot") or self.options.graphics is False:
            return True
        if (named := self.options.grid_sensors) is not None:
            return any(sensor == name or sensor.endswith(f"_{name}") for name in named)  # or stacked
        return False if "Camera" in sensor or "RenderTexture" in sensor else None
