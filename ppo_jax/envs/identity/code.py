"""Digests the Python code that a task comes from: the user's modules, and an installed env's own."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import json
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple

from ppo_jax.envs import suites
from ppo_jax.envs.digest import digest_tree
from ppo_jax.envs.identity import contents, scripts
from ppo_jax.utils import imports
from ppo_jax.version import __version__

# An upgrade of these is no other task.
_LIBRARIES = (
    *("ppo_jax", "jax", "jaxlib", "flax", "optax", "numpy", "torch"),
    *("gymnasium", "ale_py", "envpool", "stable_baselines3", "pettingzoo.utils", *suites.PACKAGES.values()),
)


class _Module(NamedTuple):
    """What one file holds."""

    digest: str
    imports: list[str]  # dotted names, of modules or their members; a relative one starts with dots
    is_script: bool


class Code:
    """The code behind some functions, classes and objects, with all of the user's modules that it imports.

    An installed module brings only those of its own package that it imports itself, as a package may be huge.

    Attributes:
        digests: By file, or by name for a function from a notebook.
        is_whole: Whether all of it lies in modules, and none in a notebook or a script that trains.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.digests: dict[Path | str, str] = {}
        self.is_whole = True
        self._visited: dict[int, object] = {}
        for root in roots:
            self._add(root)

    def _add(self, value: object) -> None:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value  # which keeps its id from being used again
        if isinstance(value, Path):
            return self._add_file(value)
        if isinstance(value, ModuleType):
            self._add_defined_in(value.__name__, getattr(value, "__file__", None))
        elif isinstance(value, FunctionType):
            if not self._add_defined_in(str(value.__globals__.get("__name__")), value.__code__.co_filename):
                self._add_cell(value)
        elif isinstance(value, type):
            file = getattr(sys.modules.get(value.__module__), "__file__", None)
            if not self._add_defined_in(value.__module__, file):
                for method in filter(inspect.isfunction, vars(value).values()):
                    self._add(method)
        for part in _parts(value):
            self._add(part)

    def _add_defined_in(self, module: str, file: str | None) -> bool:
        """Returns False for code that has no file."""
        if any(f"{module}.".startswith(f"{name}.") for name in _LIBRARIES) or _is_standard(module):
            return True
        if not (file and Path(file).is_file()):
            self.is_whole = False
            return False
        self._add_file(Path(file))
        return True

    def _add_file(self, path: Path) -> None:
        waiting = [path, *_neighbours(path.resolve())]
        while waiting:
            if (path := waiting.pop().resolve()) in self.digests:
                continue
            module = _read(path)
            self.digests[path] = module.digest
            self.is_whole &= not module.is_script
            if not imports.is_installed(path):
                waiting += [file for name in module.imports for file in _imported_files(name, path)]

    def _add_cell(self, function: FunctionType) -> None:
        """Adds a function from a notebook, and the functions, classes and modules that it names."""
        code = function.__code__
        with contextlib.suppress(SyntaxError):
            cell = ast.parse("".join(linecache.getlines(code.co_filename)))
            if nodes := scripts.functions_at(cell, code.co_firstlineno):
                self.digests[f"{code.co_qualname} in the notebook"] = digest_tree(nodes[0])[:16]
                for name in sorted(scripts.names_in(nodes[0]) & function.__globals__.keys()):
                    self._add(code_of(function.__globals__[name]))


def _is_standard(module: str) -> bool:
    """A module of the user's may have the name of one of Python's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module.partition(".")[0] in sys.stdlib_module_names and (
        not file or imports.is_installed(Path(file))
    )


def _parts(value: object) -> list[object]:
    """Returns the other code that an object is made of."""
    if isinstance(value, type):
        return list(value.__bases__)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *map(code_of, (*value.args, *value.keywords.values()))]
    parts: list[object] = [] if isinstance(value, FunctionType | ModuleType) else [type(value)]
    wrapped = inspect.getattr_static(value, "__wrapped__", None)  # as by jax.jit
    return [*parts, wrapped] if callable(wrapped) else parts


def code_of(value: object) -> object:
    """Returns a function, a class or a module as it is, and the class of a plain value."""
    return value if callable(value) or isinstance(value, ModuleType) else type(value)


def module_digest(path: Path) -> str:
    """Returns the digest of a module as `Code` has it, and that of any other file's bytes."""
    return _read(path).digest


def _read(path: Path) -> _Module:
    if path.suffix != ".py":
        return _Module(contents.file_digest(path), [], False)
    source = path.read_bytes()
    key = f"module {__version__} {contents.digest_of(source)}"
    return _Module(*json.loads(contents.remembered(key, lambda: json.dumps(_parse(source)))))


def _parse(source: bytes) -> _Module:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the env fails by itself, if it ever imports this
        return _Module(contents.digest_of(source), [], False)
    if is_script := scripts.starts_training(tree):
        tree = scripts.task_part(tree)
    return _Module(digest_tree(tree)[:16], sorted(set(_imported_names(tree))), is_script)


def _imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (start + alias.name for alias in node.names)


def _neighbours(path: Path) -> list[Path]:
    """Returns the modules that an installed one imports from its own package, as it may its rewards."""
    inner = Path(imports.within_packages(path) or "").parts
    if len(inner) < 2:
        return []
    package = path.parents[len(inner) - 2]
    names = (re.sub(rf"^{re.escape(package.name)}\.", "." * (len(inner) - 1), x) for x in _read(path).imports)
    return [file for name in names if name.startswith(".") for file in _imported_files(name, path)[-1:]]


def _imported_files(name: str, importer: Path) -> list[Path]:
    """Returns the files that an import runs, if it is relative or of the user's code. It runs none itself."""
    level, parts = len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")
    if level:
        folders = list(importer.parents)[level - 1 : level]
        files = [folder / "__init__.py" for folder in folders]
    else:
        files, folders = _top_level(parts.pop(0))
    for part in parts:
        files += [x for folder in folders for x in (folder / f"{part}.py", folder / part / "__init__.py")]
        folders = [folder / part for folder in folders]
    return [file for file in files if file.is_file()]


def _top_level(name: str) -> tuple[list[Path], list[Path]]:
    """Returns the file and the folders of a module or package, if it is the user's."""
    with contextlib.suppress(ImportError, ValueError):
        if name not in _LIBRARIES and (spec := importlib.util.find_spec(name)):
            files = [Path(spec.origin)] if spec.origin and spec.has_location else []
            folders = list(map(Path, spec.submodule_search_locations or ()))
            if not any(map(imports.is_installed, files + folders)):
                return files, folders
    return [], []
