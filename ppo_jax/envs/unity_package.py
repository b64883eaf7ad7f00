"""Knows what differs between the versions of com.unity.ml-agents, which all speak one protocol."""

import re
from typing import Literal

# How a sensor of shape [channels, height, width] is sent: pixel by pixel, or channel by channel.
PixelOrder = Literal["interleaved", "planar"]
Version = tuple[int, ...]

PLANAR_CHECKOUT = 'a git checkout whose CHANGELOG.md says "correct CHW layout"'


def version(package: str) -> Version | None:
    """Returns the three numbers of a version such as 3.0.0-exp.1, or None if it is not one."""
    found = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(-[\w.]{1,20})?", package, re.ASCII)
    return tuple(map(int, found.groups()[:3])) if found else None


def pixel_order(package: str) -> PixelOrder | None:
    """Returns the order of an uncompressed image's values, or None if the version does not tell.

    Unity made it planar soon after 4.0.0, and the checkouts from then until 4.0.1 still have that number.
    """
    numbers = version(package)
    if numbers in (None, (4, 0, 0)):
        return None
    return "interleaved" if numbers and numbers < (4, 0, 0) else "planar"


def has_barracuda(package: str) -> bool:
    """Returns whether this version is from before Sentis replaced Barracuda as what runs its models."""
    return (version(package) or (3,)) < (3,)
