"""Settings as plain data (dicts, lists, text, numbers, flags and None), within stated limits."""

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
    """A bad setting. It carries its key, so that a loader can say where the setting was written."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


def clipped(text: str, width: int = 60) -> str:
    """A user's text, cut to fit a one-line message."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spelled(key: Key) -> str:
    """`("network", "hidden", 0)` as `network.hidden[0]`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{clipped(part)}" for part in key)
    return clipped("".join(parts).removeprefix("."), 100)


def quoted(value: Any) -> str:
    """A value as a message shows it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return clipped(repr(value) if isinstance(value, str) else reprlib.repr(value))


class Budget:
    """Counts values as they are read, so that input past a limit is refused before it is expanded."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, depth: int, text: str = "", values: int = 1) -> None:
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


def plain(value: Any, key: Key = (), budget: Budget | None = None) -> Any:
    """A copy with lists for tuples and arrays, and Python's numbers for numpy's. Sections are kept."""
    budget = budget or Budget()
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
        Budget().spend(len(key), values=math.prod(value.shape))
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    budget.spend(len(key), value if isinstance(value, str) else "")

    if isinstance(value, Mapping):
        for name in value:
            if not isinstance(name, str):
                where = spelled(key) or "the config"
                raise SettingError(f"{where} has the key {quoted(name)}, but keys must be text.", key)
            budget.spend(len(key), name, values=0)
        return {name: plain(item, (*key, name), budget) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, (*key, index), budget) for index, item in enumerate(value)]
    if isinstance(value, float) and math.isnan(value):
        raise SettingError(f"{spelled(key)} is NaN. Give it a number.", key)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise SettingError(f"{spelled(key)} does not fit in 64 bits. Give it a smaller number.", key)
    if value is None or isinstance(value, str | int | float | BaseModel):
        return value
    raise SettingError(
        f"{spelled(key)}={quoted(value)} cannot be stored in a config. "
        "Give numbers, text, true, false, null, or lists and dicts of those.",
        key,
    )


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"ppo": {"gamma": 0.9}}` as `{"ppo.gamma": 0.9}`. An empty section leaves no key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the values of `over` laid on top, section by section."""
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
