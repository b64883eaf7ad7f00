"""Reads pickles as plain data. Nothing that a pickle names is imported, looked up or called.

A pickle is a program whose only way out is to name a class or a function. Here each name gives a new subclass
of `Pickled`, which notes what it was called with and does nothing else.
"""

import io
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

MAX_BYTES = 2**31  # of a file, unpacked

_STORAGES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4"}


class Pickled:
    """Stands for an object that a pickle would have made.

    Attributes:
        name: Of its class or function, as `module.name`.
        args, state, items: What that was called with, the attributes that it was given, and its entries.
    """

    name = "a computed function"
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.args, made.state, made.items = args, None, {}
        if cls.name.endswith("._function_setstate") and isinstance(args[0], Pickled):
            args[0].state = args[1]  # how cloudpickle gives a function its name and its closure
        return made

    def __call__(self, *args: Any) -> "Pickled":
        return Pickled(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items |= enumerate(values, len(self.items))


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})


def read_pickle(data: bytes, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Returns a pickle's value, with `Pickled` for all but Python's own types. Raises ValueError."""
    reader = _Reader(io.BytesIO(data))
    if persistent_load:
        reader.persistent_load = persistent_load  # type: ignore[assignment]
    try:
        return reader.load()
    except Exception as error:  # a damaged pickle raises nearly anything
        raise ValueError(f"a pickle in it cannot be read ({str(error) or type(error).__name__})") from None


def name_of(value: object) -> str:
    """Returns `module.name` for a pickled class, or for an object that of its class."""
    is_pickled = isinstance(value, Pickled) or (isinstance(value, type) and issubclass(value, Pickled))
    return str(value.name) if is_pickled else type(value).__name__  # type: ignore[attr-defined]


def closure_of(function: object) -> tuple[str, list[object]]:
    """Returns the qualified name of a function that cloudpickle wrote, and the values that it closes over."""
    match function:
        case Pickled(state=(_, {"__qualname__": str(name), "__closure__": [*cells]})):
            return name, [cell.args[0] for cell in cells if isinstance(cell, Pickled) and cell.args]
    return "", []


def as_dict(value: object) -> dict[Any, Any]:
    """Returns a dict, the entries of an OrderedDict, or the attributes of any other object."""
    if isinstance(value, Pickled):
        value = value.items if value.name == "collections.OrderedDict" else value.state
    if not isinstance(value, dict):
        raise ValueError(f"it has a {name_of(value)} in place of a dict")
    return value


def as_array(value: object) -> np.ndarray:
    """Returns a number, or an array of numpy or of torch. Raises ValueError for anything else."""
    if isinstance(value, int | float):
        return np.asarray(value)
    if isinstance(value, Pickled):
        match value.name.partition(".")[0], value.name.rpartition(".")[2], value.args, value.state:
            case "numpy", "scalar", (dtype, bytes(data)), _:
                return np.frombuffer(data, as_dtype(dtype)).reshape(())
            case "numpy", "_frombuffer", (bytes(data) | bytearray(data), dtype, shape, order, *_), _:
                return np.frombuffer(data, as_dtype(dtype)).reshape(shape, order=order)
            case "numpy", "_reconstruct", _, (_, shape, dtype, is_fortran, bytes(data)):
                return np.frombuffer(data, as_dtype(dtype)).reshape(shape, order="F" if is_fortran else "C")
            case "torch", "_rebuild_parameter", (tensor, *_), _:
                return as_array(tensor)
            case "torch", "_rebuild_tensor_v2", (np.ndarray() as storage, offset, shape, strides, *_), _:
                if math.prod(shape) <= storage.size:  # and numpy checks that the view stays inside it
                    steps = [stride * storage.itemsize for stride in strides]
                    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps)
    raise ValueError(f"it has a call of {name_of(value)} in place of numbers")


def as_dtype(value: object) -> np.dtype:
    if isinstance(value, Pickled) and value.name == "numpy.dtype":
        code = f"{value.state[1]}{value.args[0]}"
        if re.fullmatch(r"[<>|=][biuf][1248]", code):
            return np.dtype(code)
    raise ValueError("it has an array of something other than numbers")


def open_archive(source: Any) -> zipfile.ZipFile:
    """Opens a zip file whose members unpack to at most `MAX_BYTES`."""
    archive = zipfile.ZipFile(source)
    if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
        raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return archive


def read_torch(archive: zipfile.ZipFile) -> Any:
    """Returns what `torch.save` wrote. `as_array` gives its tensors."""
    folder = next(x for x in archive.namelist() if x.endswith("/data.pkl")).removesuffix("data.pkl")
    storages: dict[str, bytes] = {}

    def storage(reference: Any) -> np.ndarray | None:
        _, kind, key, *_ = reference
        code = _STORAGES.get(name_of(kind).removeprefix("torch.").removesuffix("Storage"))
        if key not in storages:
            storages[key] = archive.read(f"{folder}data/{key}")
        return np.frombuffer(storages[key], f"<{code}") if code else None

    return read_pickle(archive.read(f"{folder}data.pkl"), storage)
