"""Separates the task from the command, in a script that defines an env and also trains in it.

The settings are compared by themselves, so a higher `total_steps` in such a script is no other task.
"""

import ast
from collections.abc import Iterator

_TRAINING = {"Trainer": 0, "train_together": 1}  # and the position of the argument `env`
_COMMAND = {*_TRAINING, "Config", "load_config"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Import, ast.ImportFrom)


def starts_training(tree: ast.AST) -> bool:
    return any(_called(node) in _TRAINING for node in ast.walk(tree))


def task_part(script: ast.Module) -> ast.Module:
    """Returns its functions and classes, the env that it trains in, and what sets the names in those."""
    parts = list(_parts(script))
    kept = {part for part in parts if not isinstance(part, _STATEMENTS)}
    variables = {name for part in parts if isinstance(part, ast.Assign) for name in _set_by(part, set())}
    while True:
        needed = {"*", *(name for part in kept for name in names_in(part))}
        if not (more := {part for part in parts if part not in kept and _set_by(part, variables) & needed}):
            return ast.Module([_as_statement(part) for part in parts if part in kept], [])
        kept |= more


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """Yields, in order, the largest definitions and statements that are free of the command."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*_FUNCTIONS, ast.ClassDef)) and not starts_training(child):
            yield from _parts(child) if _is_command(child) and isinstance(child, _FUNCTIONS) else [child]
            continue
        if isinstance(child, _STATEMENTS) and not _is_command(child):
            yield child
        if isinstance(child, ast.Call) and (position := _TRAINING.get(_called(child))) is not None:
            given = [
                *child.args[position : position + 1],
                *(x.value for x in child.keywords if x.arg == "env"),
            ]
            yield from (env for env in given if not (_is_command(env) or isinstance(env, ast.Constant)))
        yield from _parts(child)


def _set_by(part: ast.AST, variables: set[str]) -> set[str]:
    """Returns the names that a statement binds, and those `variables` whose method it calls."""
    if isinstance(part, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in part.names}
    if isinstance(part, ast.Expr):
        return names_in(part.value.func) & variables if isinstance(part.value, ast.Call) else set()
    targets = part.targets if isinstance(part, ast.Assign) else [getattr(part, "target", part)]
    return {name for target in targets for name in names_in(target)}


def _as_statement(part: ast.AST) -> ast.stmt:
    if isinstance(part, ast.expr):
        return ast.Expr(part)
    assert isinstance(part, ast.stmt)
    return part


def _is_command(tree: ast.AST) -> bool:
    return any(_called(node) in _COMMAND for node in ast.walk(tree))


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def functions_at(tree: ast.AST, line: int) -> list[ast.AST]:
    """Returns the functions that begin on a line, with their decorators."""
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    return [x for x in functions if [*getattr(x, "decorator_list", ()), x][0].lineno == line]
