"""Hashes parsed Python code, so that comments, docstrings and layout do not change the hash.

The hash of an env's file is part of a run directory's name and is stored in the run, so it must stay stable.
"""

import ast
import hashlib
import itertools
from typing import Any

# Fields of syntax nodes that do not affect what the code does.
_IGNORED_FIELDS = {"kind", "type_comment", "type_ignores"}


def digest_tree(tree: ast.AST) -> str:
    """Returns the sha256 of a syntax tree, which is the same on every Python version."""
    return hashlib.sha256(ascii(_canonicalize(tree)).encode()).hexdigest()


def _canonicalize(node: Any) -> Any:
    """Returns a tree as nested lists. The text of `ast.dump` would change between Python versions."""
    if isinstance(node, list):
        return [_canonicalize(child) for child in node if not _does_nothing(child)]
    if isinstance(node, ast.JoinedStr):
        return _canonicalize_f_string(node)
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _canonicalize(value)) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS
    ]
    # Newer versions add fields, which are empty in code that the older ones can parse.
    return [type(node).__name__, sorted(field for field in fields if field[1] not in (None, []))]


def _does_nothing(node: Any) -> bool:
    """Returns whether a node is a docstring, or the `pass` or `...` that may replace a removed one."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _canonicalize_f_string(node: ast.JoinedStr) -> Any:
    """Returns an f-string with adjacent text joined, since Python versions split it in different ways."""
    parts: list[Any] = []
    for is_text, group in itertools.groupby(node.values, lambda part: isinstance(part, ast.Constant)):
        pieces: list[Any] = list(group)
        if not is_text:
            parts += _canonicalize(pieces)
        elif text := "".join(piece.value for piece in pieces):
            parts.append(_canonicalize(ast.Constant(text)))
    return parts[0] if len(parts) == 1 and parts[0][0] == "Constant" else ["JoinedStr", parts]
