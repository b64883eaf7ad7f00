"""This module converts values to strict JSON, which has no NaN and no infinity."""

import json
import math
from collections.abc import Mapping
from typing import Any


def json_safe(value: Any) -> Any:
    """Returns a copy with Python's numbers and lists for numpy's and jax's, and None for NaN and infinity.

    It is for measurements, where null means that there is no result.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
