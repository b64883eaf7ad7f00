"""Reads, and never runs, the Python that RL Zoo keeps in strings: "dict(activation_fn=nn.ReLU)"."""

import ast
import warnings
from dataclasses import dataclass
from typing import Any

from ppo_jax.config.plain import SettingError, clipped, quoted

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
