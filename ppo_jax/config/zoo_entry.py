"""An RL Zoo entry as it is being read. Whatever no rule takes from it is reported."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.config.plain import SettingError, clipped, quoted
from ppo_jax.config.zoo_python import read_options


@dataclass
class Entry:
    """Settings of theirs that are still to be read.

    Attributes:
        prefix: Where they lie in the whole entry, such as "policy_kwargs.".
        notes: What differs in our config, shared with the entry's parts.
    """

    left: dict[str, Any]
    prefix: str = ""
    notes: list[str] = field(default_factory=list)
    _asked: list[str] = field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        self._asked.append(name)
        return self.left.pop(name, default)

    def take_count(self, name: str, default: int) -> int:
        value = self.take(name, default)
        if type(value) not in (int, float) or not 1 <= value < 2**63 or value != int(value):
            raise self.error(name, value, "Give a whole number of at least 1.")
        return int(value)

    def take_flag(self, name: str, default: bool) -> bool:
        value = self.take(name, default)
        if not isinstance(value, bool):
            raise self.error(name, value, "Give true or false.")
        return value

    def take_part(self, name: str) -> "Entry":
        return Entry(read_options(self.take(name), name), f"{name}.", self.notes)

    def note(self, name: str, value: Any, difference: str) -> None:
        self.notes.append(f"{self._shown(name, value)}: {difference}")

    def error(self, name: str, value: Any, way_out: str) -> SettingError:
        key = (self.prefix + name).partition(".")[0]
        return SettingError(f"{self._shown(name, value)} is not valid. {way_out}", (key,))

    def finish(self, harmless: dict[str, Any], reasons: dict[str, str]) -> None:
        """Notes all that is left, but for the values that ask for what we do anyway."""
        for name, value in self.left.items():
            if name not in harmless or harmless[name] != value:
                near = [] if name in reasons else difflib.get_close_matches(name, self._asked, 1, 0.8)
                reason = f"Did you mean {near[0]}?" if near else reasons.get(name, "It has no equivalent.")
                self.note(name, value, f"left out. {reason}")

    def _shown(self, name: str, value: Any) -> str:
        return f"{self.prefix}{clipped(name)}={quoted(value)}"
