"""Reads the observations that a user's program recorded, from CSV, JSON Lines or `.npz`.

Every reader returns one array `[observations, ...]` for each input of the model.
"""

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax.diagnose.csv_table import read_features
from ppo_jax.errors import UsageError
from ppo_jax.utils.npz import read_npz

MAX_BYTES = 2**30
MIN_OBSERVATIONS = 20

_WHOLE_OBSERVATION_KEYS = ("obs", "observation", "observations")

Shapes = Mapping[str, tuple[int, ...]]  # of the model's inputs, without the batch axis


def read_recording(path: Path, shapes: Shapes, columns: str | None = None) -> dict[str, np.ndarray]:
    """Returns the recorded observations as one array `[observations, *shape]` for each entry of `shapes`.

    Args:
        columns: The value of `--columns`, for a CSV file.
    """
    read_csv = functools.partial(_read_csv, columns=columns)
    readers: dict[str, Callable[[Path, Shapes], dict[str, np.ndarray]]] = {
        **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
        **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
        ".npz": _read_npz,
    }
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path} is not a .csv, .jsonl or .npz file. Save the observations as one of those.")
    if columns is not None and readers[path.suffix.lower()] is not read_csv:
        raise UsageError(f"--columns is for a CSV file, and {path} is not one. Leave it out.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over the limit of 1 GiB. A few thousand observations are enough.")
        arrays = readers[path.suffix.lower()](path, shapes)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        raise UsageError(
            f"The arrays in {path} have different lengths: {sorted(counts)}. Record every input at each step."
        )
    if (count := min(counts)) < MIN_OBSERVATIONS:
        raise UsageError(
            f"{path} has {count} observations. Record {MIN_OBSERVATIONS} at least, or better 500."
        )
    return arrays


def _count_features(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _describe_wrong_width(path: Path, width: int, shapes: Shapes) -> str:
    inputs = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
    return (
        f"{path} has {width:,} numbers in each observation, and the model takes "
        f"{_count_features(shapes):,}: {inputs}. Record just what the model is given."
    )


def _split_into_inputs(path: Path, table: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    """Splits `[observations, ...]`, where each row holds all the inputs concatenated, by input."""
    num_features = _count_features(shapes)
    if (width := math.prod(table.shape[1:])) != num_features and len(table):
        raise UsageError(_describe_wrong_width(path, width, shapes))
    if len(shapes) == 1 and table.ndim > 2:
        ((name, shape),) = shapes.items()
        if table.shape[1:] not in (shape, (1, *shape)):  # a reshape would scramble a transposed image
            raise UsageError(
                f"{path} has observations of shape {table.shape[1:]}, and the model's {name} is {shape}."
            )
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(table.reshape(len(table), num_features), ends[:-1], 1)
    return {name: x.reshape(len(x), *shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}


def _select_inputs(path: Path, recorded: Mapping[str, Any], shapes: Shapes) -> dict[str, np.ndarray]:
    """Picks the model's inputs from named sequences: one for each input, or one that holds them all."""

    def as_floats(key: str) -> np.ndarray:
        try:
            values = np.atleast_1d(recorded[key])
            if values.dtype.kind in "cmM":  # a cast would make plain numbers of complex ones and of dates
                raise UsageError(f"{key} in {path} has the dtype {values.dtype}. Save real numbers.")
            return values.astype(float)
        except UsageError:
            raise
        except (ValueError, TypeError, OverflowError):
            raise UsageError(f"{key} in {path} is not numbers of one shape at every step.") from None

    keys = {name: name if name in recorded else name.removeprefix("obs.") for name in shapes}
    if all(key in recorded for key in keys.values()):
        arrays: dict[str, np.ndarray] = {}
        for name, key in keys.items():
            arrays |= _split_into_inputs(path, as_floats(key), {name: shapes[name]})
        return arrays
    for key in recorded:
        if key in _WHOLE_OBSERVATION_KEYS or len(recorded) == 1:
            return _split_into_inputs(path, as_floats(key), shapes)
    contents = ", ".join(list(recorded)[:8]) or "nothing"
    raise UsageError(
        f"{path} holds {contents}. Name the observations as the model does: {', '.join(shapes)}."
    )


def _read_npz(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    return _select_inputs(path, read_npz(path, MAX_BYTES, "Record fewer observations."), shapes)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from None


def _read_json_lines(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    def flatten(value: Any, name: str) -> dict[str, Any]:
        """Returns the leaves of a JSON value by dotted name, as the model names its inputs."""
        if isinstance(value, list) and any(key.startswith(f"{name}.0") for key in shapes):
            value = dict(enumerate(value))  # the parts of a Tuple space
        if not isinstance(value, dict):
            return {name: value}
        leaves: dict[str, Any] = {}
        for key, part in value.items():
            leaves |= flatten(part, f"{name}.{key}".lstrip("."))
        return leaves

    recorded: dict[str, list[Any]] = {}
    for line_number, line in enumerate(_read_text(path).split("\n"), 1):
        try:
            value = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            raise UsageError(
                f"{path}, line {line_number}: this is not JSON. Write one observation a line."
            ) from None
        for key, leaf in flatten(value, "" if isinstance(value, dict) else "obs").items():
            recorded.setdefault(key, []).append(leaf)
    return _select_inputs(path, recorded, shapes)


def _read_csv(path: Path, shapes: Shapes, columns: str | None) -> dict[str, np.ndarray]:
    table = read_features(path, _read_text(path), _count_features(shapes), columns)
    return _split_into_inputs(path, table, shapes)
