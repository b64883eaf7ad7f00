"""A fingerprint of Python source that only a change to what the code does can alter."""

import ast
import hashlib
import itertools
from typing import Any

_SPELLING = {"kind", "type_comment", "type_ignores"}


def digest_tree(tree: ast.AST) -> str:
    """A sha256 that ignores comments, docstrings and layout, and is the same on every Python."""
    return hashlib.sha256(ascii(_canonical(tree)).encode()).hexdigest()


def _canonical(node: Any) -> Any:
    """A tree as nested lists. `ast.dump` will not do: its text changes between Python versions."""
    if isinstance(node, list):
        return [_canonical(child) for child in node if not _does_nothing(child)]
    if isinstance(node, ast.JoinedStr):
        return _f_string(node)
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _canonical(value)) for name, value in ast.iter_fields(node) if name not in _SPELLING]
    # Newer versions add fields, which are empty in code that the older ones can parse.
    return [type(node).__name__, sorted(field for field in fields if field[1] not in (None, []))]


def _does_nothing(node: Any) -> bool:
    """Docstrings, and the `pass` or `...` that stands in for one that was removed."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _f_string(node: ast.JoinedStr) -> Any:
    """Versions cut the text of an f-string into different pieces, some of them empty."""
    parts: list[Any] = []
    for is_text, group in itertools.groupby(node.values, lambda part: isinstance(part, ast.Constant)):
        pieces: list[Any] = list(group)
        if not is_text:
            parts += _canonical(pieces)
        elif text := "".join(piece.value for piece in pieces):
            parts.append(_canonical(ast.Constant(text)))
    return parts[0] if len(parts) == 1 and parts[0][0] == "Constant" else ["JoinedStr", parts]
