"""Lengths of time, as people write them."""

import re

from ppo_jax.errors import UsageError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d+(?:\.\d+)?"


def parse_duration(written: float | str) -> float:
    """Seconds, from a number of them, `5h50m`, or Slurm's `5:50:00` and `1-05:50:00`."""
    text, seconds = str(written).replace(" ", "").lower(), 0.0
    if isinstance(written, int | float) or re.fullmatch(_NUMBER, text):
        seconds = float(written)
    elif match := re.fullmatch("".join(f"(?:({_NUMBER}){unit})?" for unit in _UNITS), text) or re.fullmatch(
        r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text
    ):
        seconds = sum(
            float(part or 0) * size for part, size in zip(match.groups(), _UNITS.values(), strict=True)
        )
    if not seconds > 0:
        raise UsageError(f"The time limit {written!r} is not a length of time. Write 5h50m, 90s or 5:50:00.")
    return seconds
