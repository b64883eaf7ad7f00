"""Faults in images, and in other inputs too large to be judged feature by feature."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppo_jax.diagnose.causes import Finding
from ppo_jax.export.statistics import profile


def image_causes(name: str, images: np.ndarray, known: Mapping[str, Any]) -> Iterator[Finding]:
    low, high, span = images.min(), images.max(), known["high"] - known["low"]
    ranges = (
        f"{name} runs from {low:.4g} to {high:.4g}, and in training from {known['low']:.4g} to "
        f"{known['high']:.4g}."
    )
    if span > 0 and not span / 20 < high - low < span * 20:
        yield Finding("units", f"{ranges} Give it in the units of training, such as raw bytes.", [name])
    elif low < known["low"] - span or high > known["high"] + span:
        yield Finding("out_of_range", f"{ranges} Check how it is computed.", [name])
    else:
        for axis, (expected, spread) in enumerate(zip(known["profiles"], known["spreads"], strict=True)):
            if expected is None:
                continue
            found = profile(images, axis).mean(0)
            direct, mirrored = (np.sqrt(np.square(x - expected).mean()) for x in (found, found[::-1]))
            if direct > 3 * mirrored and direct > spread + 0.01 * span:
                what = (
                    "channels in the opposite order (BGR for RGB?)" if len(found) <= 4 else "a mirror image"
                )
                yield Finding("swapped", f"{name} is reversed along axis {axis}: {what}. Flip it.", [name])
