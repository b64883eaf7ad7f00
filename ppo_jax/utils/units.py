"""Parses and formats durations and counts as people write them."""

import re

from ppo_jax.errors import UsageError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d+(?:\.\d+)?"
# Both patterns have one group for each of _UNITS.
_WITH_UNITS = re.compile("".join(f"(?:({_NUMBER}){unit})?" for unit in _UNITS))
_SLURM = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def parse_duration(written: float | str) -> float:
    """Returns seconds, from a number of them, `5h50m`, or Slurm's `5:50:00` and `1-05:50:00`."""
    text, seconds = str(written).replace(" ", "").lower(), 0.0
    if isinstance(written, int | float) or re.fullmatch(_NUMBER, text):
        seconds = float(written)
    elif match := _WITH_UNITS.fullmatch(text) or _SLURM.fullmatch(text):
        seconds = sum(
            float(part or 0) * size for part, size in zip(match.groups(), _UNITS.values(), strict=True)
        )
    if not seconds > 0:
        raise UsageError(f"The time limit {written!r} is not a length of time. Write 5h50m, 90s or 5:50:00.")
    return seconds


def format_count(count: float) -> str:
    """Formats a count with three digits and a suffix: 950, 12.3k, 2M, 1.05B."""
    rounded = float(f"{count:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def format_duration(seconds: float) -> str:
    """Formats a duration in its two largest units: 42s, 3m07s, 5h50m, 2d03h."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
