"""Handles settings as plain data: dicts, lists, text, numbers, booleans and None.

It also holds the limits on their size, and formats keys and values for messages.
"""

import math
import os
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ppo_jax.errors import UsageError

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_CHARACTERS = 100_000

Key = tuple[str | int, ...]  # ("network", "hidden", 0)


class SettingError(UsageError):
    """Reports a bad setting. It carries the key, so that a loader can add the line."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


def shorten(text: str, width: int = 60) -> str:
    """Returns a user's text, shortened and escaped to fit in a one-line message."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_key(key: Key) -> str:
    """Formats `("network", "hidden", 0)` as `network.hidden[0]`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{shorten(part)}" for part in key)
    return shorten("".join(parts).removeprefix("."), 100)


def format_value(value: Any) -> str:
    """Formats a value for a message, with YAML's words for None and booleans."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return shorten(repr(value) if isinstance(value, str) else reprlib.repr(value))


class SizeCounter:
    """Counts values as they are read, to refuse oversized input before it is expanded."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def add(self, depth: int, text: str = "", values: int = 1) -> None:
        """Counts `values` values and `text`, found `depth` levels down. Raises once a limit is passed."""
        self._values += values
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise SettingError(
                f"the settings nest more than {MAX_DEPTH} levels deep, or contain themselves. Flatten them."
            )
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = (
                f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            )
            raise SettingError(
                f"the settings hold more than {limit}, counting every use of an alias. "
                "Keep bulk data in a file that the env reads."
            )


def to_plain(value: Any, key: Key = (), size: SizeCounter | None = None) -> Any:
    """Returns a copy with lists for tuples and arrays, Python's numbers for numpy's, and text for paths.

    Sections are kept as they are. Unlike `utils.json.json_safe`, it raises SettingError for NaN, for a type
    that a config cannot store, and for input past the limits.
    """
    size = size or SizeCounter()
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
        SizeCounter().add(len(key), values=math.prod(value.shape))  # before a huge array becomes a list
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    size.add(len(key), value if isinstance(value, str) else "")

    if isinstance(value, Mapping):
        for name in value:
            if not isinstance(name, str):
                where = format_key(key) or "the config"
                raise SettingError(f"{where} has the key {format_value(name)}, but keys must be text.", key)
            size.add(len(key), name, values=0)
        return {name: to_plain(item, (*key, name), size) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, (*key, index), size) for index, item in enumerate(value)]
    if isinstance(value, float) and math.isnan(value):
        raise SettingError(f"{format_key(key)} is NaN. Give it a number.", key)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise SettingError(f"{format_key(key)} does not fit in 64 bits. Give it a smaller number.", key)
    if value is None or isinstance(value, str | int | float | BaseModel):
        return value
    raise SettingError(
        f"{format_key(key)}={format_value(value)} cannot be stored in a config. "
        "Give numbers, text, true, false, null, or lists and dicts of those.",
        key,
    )


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens `{"ppo": {"gamma": 0.9}}` to `{"ppo.gamma": 0.9}`. An empty section leaves no key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` updated with `over`. Sections that both have are merged key by key."""
    result = dict(base)
    for key, value in over.items():
        both_are_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_are_sections else value
    return result
