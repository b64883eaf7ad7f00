"""What the converters of other trainers' settings return."""

from typing import Any, NamedTuple


class Imported(NamedTuple):
    """The result of converting another trainer's settings."""

    settings: dict[str, Any]
    notes: list[str]  # one line for each thing that was left out or changed
