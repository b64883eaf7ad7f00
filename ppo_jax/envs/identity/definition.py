"""Lists the user's code that an env reaches, and the values that this code reads."""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import itertools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from ppo_jax.utils import imports

# A number, the hash of text, or the `summary` of an array. Text is never stored, since it may be a secret.
Value = Any

_NOT_THE_TASK = {"render", "close", "metadata", "render_mode"}
_SETTINGS_FILES, _MAX_FILE_BYTES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml"), 2**22
_MAX_DEPTH, _MAX_LISTED, _MAX_ITEMS, _MAX_VALUES = 6, 16, 10_000, 400


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def summary(array: np.ndarray) -> list[float]:
    """Returns an array's size, its total magnitude and a weighted sum, to be compared with a tolerance."""
    flat = np.clip(np.nan_to_num(array.astype(np.float64).ravel()), -1e30, 1e30)
    return [flat.size, float(np.abs(flat).sum()), float(flat @ np.cos(np.arange(flat.size)))]


class Definition:
    """What can be reached from some objects without running them.

    It follows classes, functions, closures, globals and attributes through the user's own modules, and stops
    at installed code.

    Attributes:
        code: By qualified name, a hash of a function's bytecode. Comments and line numbers do not count.
        values: By an expression such as `arms.pay`.
        incidental: The names of those values that look like a port, a job's id, a host or a time.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._used_names: set[str] = set()
        for _ in range(3):  # attributes count only if code or text names them, which earlier passes find out
            self.code: dict[str, str] = {}
            self.values: dict[str, Value] = {}
            self.incidental: set[str] = set()
            self._visited: dict[int, Any] = {}
            for name, root in roots.items():
                self._visit(name, root, 0)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | str | bytes | PurePath | enum.Enum):
            return self._add_scalar(name, value)
        if id(value) in self._visited or depth > _MAX_DEPTH:
            return
        self._visited[id(value)] = value  # which keeps its id from being used again
        if isinstance(value, np.ndarray | jax.Array):
            if isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf":
                self._add(name, summary(np.asarray(value)))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType) and _is_users(value.__code__.co_filename):
            self._visit_function(value)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            self._visit_container(name, value, depth)
        else:
            self._visit_class(type(value))
            for part, child in self._parts(name, value):
                self._visit(part, child, depth + 1)

    def _add_scalar(self, name: str, value: Any) -> None:
        if isinstance(value, enum.Enum):
            value = value.name
        if isinstance(value, str | bytes | PurePath):
            self._note_text(text := os.fsdecode(value))
            text = os.path.basename(text) if os.path.isabs(text) else text  # the checkout may move
            self._add(name, f"text {short_hash(text)}", any(map(str.isdigit, text)))
        elif isinstance(value, float):
            self._add(name, value if np.isfinite(value) else str(value), 1e9 < value < 1e10)
        else:
            self._add(
                name,
                value,
                value is not None and value >= 1024 and (value % 100 > 0 or "port" in name.lower()),
            )

    def _note_text(self, text: str) -> None:
        """Follows what text may name: an attribute, as for `getattr`, or a file of settings."""
        self._used_names.add(text)
        if (
            text.endswith(_SETTINGS_FILES)
            and os.path.isfile(text)
            and os.path.getsize(text) < _MAX_FILE_BYTES
        ):
            contents = Path(text).read_bytes()  # only a doubt, since the env may write it
            self._add(
                f"the file {os.path.basename(text)}", f"contents {short_hash(contents)}", incidental=True
            )

    def _add(self, name: str, value: Value, incidental: bool = False) -> None:
        while self.values.get(name, value) != value:  # two modules or closures may use one name
            name += "'"
        if len(self.values) < _MAX_VALUES:
            self.values[name] = value
            self.incidental |= {name} if incidental else set()

    def _visit_container(self, name: str, container: Any, depth: int) -> None:
        self._add(f"len({name})", len(container))
        if isinstance(container, Mapping):
            items: Iterable[tuple[Any, Any]] = container.items()
        elif isinstance(container, set | frozenset):  # whose order differs between processes
            items = enumerate(sorted((x for x in container if isinstance(x, int | str | tuple)), key=ascii))
        else:
            items = zip(getattr(container, "_fields", itertools.count()), container, strict=False)
        values, incidental = self.values, self.incidental
        if is_long := len(container) > _MAX_LISTED:
            self.values, self.incidental = {}, set()
        for key, item in itertools.islice(items, _MAX_ITEMS):
            if isinstance(key, int | str | tuple | enum.Enum):
                self._visit(f"{name}[{key!r:.40}]", item, depth + 1)
        if is_long:  # it is listed as one value
            merged, is_incidental = self.values, bool(self.incidental)
            self.values, self.incidental = values, incidental
            rounded = {
                key: [f"{x:.5g}" for x in np.ravel(item).tolist() if isinstance(x, float)] or item
                for key, item in merged.items()
            }
            self._add(name, f"items {short_hash(rounded)}", is_incidental)

    def _visit_class(self, cls: type) -> None:
        for base in filter(_is_users_class, cls.__mro__):
            self._visited[id(base)] = base
            for name, member in list(vars(base).items()):
                is_internal = name.startswith(("__", "_abc_")) and not inspect.isfunction(member)
                if name not in _NOT_THE_TASK and not is_internal:
                    self._visit(f"{base.__name__}.{name}", member, 0)

    def _visit_function(self, function: types.FunctionType) -> None:
        instructions = list(_instructions(function.__code__))
        name = function.__code__.co_qualname.rpartition(">.")[2]  # without what it is nested in
        digest = short_hash(instructions)
        self.code[name] = (
            digest if self.code.get(name, digest) == digest else short_hash([self.code[name], digest])
        )
        words = [argument for _, argument in instructions if isinstance(argument, str)]
        for word in words:
            self._note_text(word)
            if {"environ", "getenv"} & set(words) and re.fullmatch(r"[A-Z][A-Z0-9_]+", word):
                self._add_variable(word)
        inputs = {
            f"{name}'s defaults": [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        }
        inputs = {key: value for key, value in inputs.items() if value}
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                inputs[variable] = cell.cell_contents
        assigned = {argument for operation, argument in instructions if operation == "STORE_GLOBAL"}
        for index, (operation, argument) in enumerate(instructions):
            if operation == "IMPORT_NAME":
                (_, level), (_, members) = instructions[index - 2 : index]
                inputs[argument] = _users_module(function, argument, members, level)
            elif operation == "LOAD_GLOBAL" and argument not in assigned and not argument.startswith("__"):
                inputs |= (
                    {argument: function.__globals__[argument]} if argument in function.__globals__ else {}
                )
        for variable, value in inputs.items():
            self._visit(variable, value, 0)

    def _add_variable(self, name: str) -> None:
        """Adds an environment variable, as a number if it is one."""
        value: Any = os.environ.get(name)
        with contextlib.suppress(TypeError, ValueError):
            value = int(value) if str(value).isdigit() else float(value)
        self._add_scalar(f"${name}", value)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yields what an object wraps, and those of its attributes that the user's code names."""
        if isinstance(value, functools.partial):
            yield from [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
        elif isinstance(value, types.MethodType):
            yield from [(name, value.__func__), (type(value.__self__).__name__, value.__self__)]
        elif isinstance(value, property):
            yield name, value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield name, value.__func__
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return
        if wrapped := attributes.get("__wrapped__"):  # as by jax.jit
            yield name, wrapped
        if not isinstance(value, types.ModuleType):  # such as np.vectorize or Gymnasium's TransformReward
            yield from ((name, x) for x in list(attributes.values()) if isinstance(x, types.FunctionType))
        if isinstance(value, types.ModuleType):
            is_followed = bool(file := attributes.get("__file__")) and _is_users(str(file))
        else:
            is_record = dataclasses.is_dataclass(value) or isinstance(
                value, argparse.Namespace | types.SimpleNamespace
            )
            is_followed = is_record or _is_users_class(type(value))
        for key, child in list(attributes.items()) if is_followed else ():
            if key in self._used_names and key not in _NOT_THE_TASK and not key.startswith("__"):
                yield f"{name}.{key}", child


def _users_module(function: types.FunctionType, name: str, members: Any, level: int) -> Any:
    """Returns what an import inside a function gives, if that is the user's own code. It may not have run."""
    with contextlib.suppress(Exception):  # which the env will meet itself, if it ever gets there
        top: Any = None if level else importlib.util.find_spec(name.partition(".")[0])
        if level or _is_users(top.origin or top.submodule_search_locations[0]):
            return __import__(name, function.__globals__, None, members, level)
    return None


@functools.cache
def _is_users(file: str) -> bool:
    """Returns whether code from a file is the user's own. A notebook's and a console's is."""
    return not (file.startswith(("<frozen", "built-in", "frozen")) or imports.is_installed(Path(file)))


def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return _is_users(file) if file else cls.__module__ == "__main__" or cls.__module__ not in sys.modules


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yields the operations and arguments of a function and of those inside it, without any positions."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, types.CodeType):
            yield from _instructions(argument)
        elif isinstance(argument, frozenset):
            yield instruction.opname, sorted(map(ascii, argument))
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction.opname, None if instruction.opcode in dis.hasjrel else argument
