"""Converts values to strict JSON, which has no NaN and no infinity."""

import functools
import json
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

_INFINITE = "infinite"


def json_safe(value: Any) -> Any:
    """Returns a copy with Python's numbers and lists for numpy's and jax's, and None for NaN and infinity.

    It is for measurements, where null means that there is no result.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value


def array_to_json(array: Any) -> Any:
    """Returns a numpy array as nested lists, with the strings "inf", "-inf" and "nan" for those values.

    It is for parameters, which must read back unchanged. A float gets the fewest digits that give the same
    value in the array's dtype, so a float32 is 0.1 and not 0.10000000149011612.
    """
    if array.ndim:
        return [array_to_json(item) for item in array]
    if array.dtype.kind != "f":
        return array.item()
    return float(str(array)) if math.isfinite(array) else str(array)


def json_text(data: Any) -> str:
    """Returns the contents of an indented JSON file. Raises ValueError for NaN and infinity."""
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def infinity_as_text(value: Any) -> Any:
    """Returns a copy of plain data with the strings "inf" and "-inf" for those values."""
    if isinstance(value, Mapping):
        return {key: infinity_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infinity_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def record_text(record: Mapping[str, Any]) -> str:
    """Returns a record as a JSON file, with infinity as text and the paths to it listed under `infinite`.

    The list keeps it apart from a setting that really is the text "inf".
    """
    paths = list(_infinite_paths(record, []))
    return json_text(infinity_as_text(record) | ({_INFINITE: paths} if paths else {}))


def read_record(text: bytes) -> dict[str, Any]:
    """Undoes `record_text`. For anything else it raises ValueError, TypeError or a LookupError."""
    record = json.loads(text)
    if not isinstance(record, dict):
        raise TypeError("a record is an object")
    for *parents, last in record.pop(_INFINITE, ()):
        parent = functools.reduce(operator.getitem, parents, record)
        parent[last] = float(parent[last])
    return record


def _infinite_paths(value: Any, path: list[str | int]) -> Iterator[list[str | int]]:
    if isinstance(value, float) and math.isinf(value):
        yield path
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _infinite_paths(item, [*path, key])
