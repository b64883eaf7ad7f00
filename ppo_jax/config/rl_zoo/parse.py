"""An RL Zoo entry as it is being read. Whatever no rule takes from it is reported."""

import ast
import difflib
import warnings
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.config.values import SettingError, clipped, quoted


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

    def error(self, name: str, value: Any, hint: str) -> SettingError:
        key = (self.prefix + name).partition(".")[0]
        return SettingError(f"{self._shown(name, value)} is not valid. {hint}", (key,))

    def finish(self, harmless: dict[str, Any], reasons: dict[str, str]) -> None:
        """Notes all that is left, but for the values that ask for what we do anyway."""
        for name, value in self.left.items():
            if name not in harmless or harmless[name] != value:
                near = [] if name in reasons else difflib.get_close_matches(name, self._asked, 1, 0.8)
                reason = f"Did you mean {near[0]}?" if near else reasons.get(name, "It has no equivalent.")
                self.note(name, value, f"left out. {reason}")

    def _shown(self, name: str, value: Any) -> str:
        return f"{self.prefix}{clipped(name)}={quoted(value)}"


MAX_CHARACTERS = 2_000


@dataclass(frozen=True)
class Code:
    """An expression whose value only running it would give, such as `nn.ReLU`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def read_options(value: Any, key: str) -> dict[str, Any]:
    """A setting that is a mapping, or the Python for one."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise SettingError(f"{key} is over {MAX_CHARACTERS:,} characters long. Shorten it.", (key,))
        value = _parsed(value, key)
    if value is not None and not isinstance(value, dict):
        raise SettingError(
            f"{key} is {quoted(value)}. It is never run, so write it out as dict(name=value, ...).",
            (key,),
        )
    return dict(value or {})


def _parsed(text: str, key: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's own, on odd escapes and literals
            return _data(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is too involved"
        raise SettingError(
            f"{key} is not a Python expression that can be read ({clipped(reason, 80)}). "
            "Check its brackets and commas.",
            (key,),
        ) from None


def _data(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return node.value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List() | ast.Tuple():
            return [_data(item) for item in node.elts]
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(part.arg for part in node.keywords):
            return {part.arg: _data(part.value) for part in node.keywords}
        case ast.Dict():
            names = [key and _data(key) for key in node.keys]
            if all(isinstance(name, str) for name in names):
                return dict(zip(names, map(_data, node.values), strict=True))
    return Code(ast.unparse(node))
