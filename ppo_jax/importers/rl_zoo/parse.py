"""Reads the settings of an RL Zoo entry, and its Python expressions, without running code."""

import ast
import difflib
import warnings
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.config.values import SettingError, format_value, shorten

_MAX_EXPRESSION_LENGTH = 2_000


@dataclass
class Entry:
    """An RL Zoo entry, or a part of one, that is being converted.

    Each conversion rule takes the settings that it knows, and `finish` reports the rest.

    Attributes:
        unread: The settings that no rule has taken yet.
        prefix: Where they are in the whole entry, such as "policy_kwargs.".
        notes: What differs in the converted config. An entry shares the list with its parts.
    """

    unread: dict[str, Any]
    prefix: str = ""
    notes: list[str] = field(default_factory=list)
    _known_names: list[str] = field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        """Removes a setting from `unread` and returns its value, or `default` if it is absent."""
        self._known_names.append(name)
        return self.unread.pop(name, default)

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
        """Takes a setting that holds options of its own, such as `policy_kwargs`."""
        return Entry(read_options(self.take(name), name), f"{name}.", self.notes)

    def note(self, name: str, value: Any, difference: str) -> None:
        """Records how the converted config differs from a setting."""
        self.notes.append(f"{self._format_setting(name, value)}: {difference}")

    def error(self, name: str, value: Any, hint: str) -> SettingError:
        """Returns the error to raise for a setting with an invalid value."""
        key = (self.prefix + name).partition(".")[0]
        return SettingError(f"{self._format_setting(name, value)} is not valid. {hint}", (key,))

    def finish(self, harmless: dict[str, Any], reasons: dict[str, str]) -> None:
        """Adds a note for each unread setting.

        Args:
            harmless: Values that ask for what ppo_jax does anyway, and need no note.
            reasons: By name, why a setting is left out.
        """
        for name, value in self.unread.items():
            if name not in harmless or harmless[name] != value:
                near = [] if name in reasons else difflib.get_close_matches(name, self._known_names, 1, 0.8)
                reason = f"Did you mean {near[0]}?" if near else reasons.get(name, "It has no equivalent.")
                self.note(name, value, f"left out. {reason}")

    def _format_setting(self, name: str, value: Any) -> str:
        return f"{self.prefix}{shorten(name)}={format_value(value)}"


@dataclass(frozen=True)
class Code:
    """An expression whose value only running it would give, such as `nn.ReLU`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def read_options(value: Any, key: str) -> dict[str, Any]:
    """Returns the dict for a setting that is a YAML mapping, or Python text such as `dict(a=1)`."""
    if isinstance(value, str):
        if len(value) > _MAX_EXPRESSION_LENGTH:
            raise SettingError(
                f"{key} is over {_MAX_EXPRESSION_LENGTH:,} characters long. Shorten it.", (key,)
            )
        value = _parse_expression(value, key)
    if value is not None and not isinstance(value, dict):
        raise SettingError(
            f"{key} is {format_value(value)}. It is never run, so write it out as dict(name=value, ...).",
            (key,),
        )
    return dict(value or {})


def _parse_expression(text: str, key: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about odd escapes and literals
            return _literal_value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is too involved"
        raise SettingError(
            f"{key} is not a Python expression that can be read ({shorten(reason, 80)}). "
            "Check its brackets and commas.",
            (key,),
        ) from None


def _literal_value(node: ast.expr) -> Any:
    """Returns the value of literals and `dict(...)` calls, with a Code for any other expression."""
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return node.value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List() | ast.Tuple():
            return [_literal_value(item) for item in node.elts]
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(part.arg for part in node.keywords):
            return {part.arg: _literal_value(part.value) for part in node.keywords}
        case ast.Dict():
            names = [key and _literal_value(key) for key in node.keys]
            if all(isinstance(name, str) for name in names):
                return dict(zip(names, map(_literal_value, node.values), strict=True))
    return Code(ast.unparse(node))
