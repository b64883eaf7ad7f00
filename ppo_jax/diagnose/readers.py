"""Observations that a user's program wrote down, as arrays `[observations, ...]` by the model's inputs."""

import csv
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax.errors import UsageError

MAX_BYTES = 2**30
MIN_OBSERVATIONS = 20

Shapes = Mapping[str, tuple[int, ...]]

# Columns that people log beside the observations.
_OTHER = ("step", "t", "time", "frame", "index", "episode", "reward", "done", "terminated", "truncated")
_TRUTH = {"true": "1", "false": "0"}


def read_recording(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    readers = {".csv": _csv, ".tsv": _csv, ".jsonl": _json_lines, ".ndjson": _json_lines, ".npz": _npz}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path} is not a .csv, .jsonl or .npz file. Save the observations as one of those.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over the limit of 1 GiB. A few thousand observations are enough.")
        arrays = readers[path.suffix.lower()](path, shapes)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        raise UsageError(
            f"The arrays in {path} have different lengths: {sorted(counts)}. Record all each step."
        )
    if (count := min(counts)) < MIN_OBSERVATIONS:
        raise UsageError(
            f"{path} has {count} observations. Record {MIN_OBSERVATIONS} at least, or better 500."
        )
    return arrays


def _width(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _split(path: Path, table: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    """From rows that hold all inputs end to end."""
    if (width := math.prod(table.shape[1:])) != _width(shapes) and len(table):
        wanted = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
        raise UsageError(
            f"{path} has {width:,} numbers in each observation, and the model takes {_width(shapes):,}: "
            f"{wanted}. Record just what the model is given."
        )
    (name, shape), several = next(iter(shapes.items())), len(shapes) > 1
    if not several and table.ndim > 2 and table.shape[1:] not in (shape, (1, *shape)):
        raise UsageError(
            f"{path} has observations of shape {table.shape[1:]}, and the model's {name} is {shape}."
        )
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(table.reshape(len(table), _width(shapes)), ends[:-1], 1)
    return {name: x.reshape(len(x), *shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}


def _named(path: Path, given: Mapping[str, Any], shapes: Shapes) -> dict[str, np.ndarray]:
    def numbers(key: str) -> np.ndarray:
        try:
            return np.atleast_1d(np.asarray(given[key], float))
        except (ValueError, TypeError):
            raise UsageError(f"{key} in {path} is not numbers of one shape at every step.") from None

    keys = {name: next((k for k in (name, name.removeprefix("obs.")) if k in given), None) for name in shapes}
    if all(keys.values()):
        return {
            name: _split(path, numbers(str(key)), {name: shapes[name]})[name] for name, key in keys.items()
        }
    whole = [key for key in given if key in ("obs", "observation", "observations") or len(given) == 1]
    if not whole:
        found = ", ".join(list(given)[:8]) or "nothing"
        raise UsageError(
            f"{path} holds {found}. Name the observations as the model does: {', '.join(shapes)}."
        )
    return _split(path, numbers(whole[0]), shapes)


def _npz(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if archive.zip and sum(part.file_size for part in archive.zip.infolist()) > MAX_BYTES:
                raise UsageError(f"{path} unpacks to over the limit of 1 GiB. Record fewer observations.")
            arrays = dict(archive)
    except UsageError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not arrays of numbers from numpy.savez: {error}") from None
    return _named(path, arrays, shapes)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from None


def _json_lines(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    def flat(value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, list) and any(key.startswith(f"{name}.0") for key in shapes):
            value = dict(enumerate(value))  # a Tuple
        if not isinstance(value, dict):
            return {name: value}
        return {
            k: x for key, part in value.items() for k, x in flat(part, f"{name}.{key}".lstrip(".")).items()
        }

    columns: dict[str, list[Any]] = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        try:
            value = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            raise UsageError(
                f"{path}, line {number}: this is not JSON. Write one observation a line."
            ) from None
        for key, part in flat(value, "" if isinstance(value, dict) else "obs").items():
            columns.setdefault(key, []).append(part)
    return _named(path, columns, shapes)


def _csv(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    text = _text(path)
    # Where the decimal mark is a comma, a spreadsheet separates by semicolons, so commas come last.
    delimiter = next((mark for mark in "\t;" if mark in text.strip().rpartition("\n")[2]), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = dict([(reader.line_num, row) for row in reader if "".join(row).strip()])
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it again as CSV.") from None
    rows = {line: row for line, row in rows.items() if not row[0].lower().startswith("sep=")}

    def number(cell: str) -> float | None:
        cell = _TRUTH.get(cell.strip().lower(), cell).replace("\N{MINUS SIGN}", "-")
        try:
            return float(cell if delimiter == "," else cell.replace(",", "."))
        except ValueError:
            return None

    above: list[list[str]] = []  # titles, comments and headers; pandas begins its header with an empty cell
    for line, row in list(rows.items()):
        is_text = all(number(cell) is None for cell in row) or row[0].startswith("#")
        if not (is_text or (not above and not row[0].strip())):
            break
        above.append(rows.pop(line))
    first = next(iter(rows.values()), [])
    headers = [[cell.strip().lower() for cell in row] for row in above if len(row) == len(first)]

    def is_observed(i: int) -> bool:
        named = any(row[i] in _OTHER or row[i].startswith("action") for row in headers)
        is_index = i == 0 and bool(headers) and not any(row[0] for row in headers)
        return not (named or is_index) and any(
            number("".join(row[i : i + 1])) is not None for row in rows.values()
        )

    columns = [i for i in range(len(first)) if any("".join(row[i : i + 1]).strip() for row in rows.values())]
    if len(columns) > _width(shapes):
        columns = list(filter(is_observed, columns))
    table = np.zeros((len(rows), len(columns)))
    for values, (line, row) in zip(table, rows.items(), strict=True):
        if len(row) <= max(columns, default=0) or "".join(row[len(first) :]).strip():
            raise UsageError(f"{path}, line {line} has {len(row)} cells, and the first line {len(first)}.")
        for place, i in enumerate(columns):
            if (value := number(row[i])) is None:
                raise UsageError(
                    f"{path}, line {line}, column {i + 1}: {row[i]!r:.40} is not a plain number."
                )
            values[place] = value
    return _split(path, table, shapes)
