"""This module holds what the converters of other trainers' settings return."""

from typing import Any, NamedTuple


class Imported(NamedTuple):
    """An Imported is the result of converting another trainer's settings."""

    settings: dict[str, Any]
    notes: list[str]  # one line for each thing that was left out or changed
