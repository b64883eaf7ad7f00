"""This module reads the observations that a user's program recorded, from CSV, JSON Lines or `.npz`.

Every reader returns one array `[observations, ...]` for each input of the model.
"""

import csv
import io
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.utils.npz import read_npz

MAX_BYTES = 2**30
MIN_OBSERVATIONS = 20

# A CSV column with one of these headers is never a feature, however many other columns there are.
# docs/evaluate.md lists them. An action may have several columns: action_0, action[1], action.move.
_RESERVED_HEADER = re.compile(
    r"step|t|time|frame|index|episode|reward|done|terminated|truncated"
    r"|action(s|_mask)?([ _]?\d+|\[.*\]|\..+)?",
    re.IGNORECASE,
)
_WHOLE_OBSERVATION_KEYS = ("obs", "observation", "observations")
_BOOLEANS = {"true": "1", "false": "0"}

Shapes = Mapping[str, tuple[int, ...]]  # of the model's inputs, without the batch axis
Rows = dict[int, list[str]]  # the cells of a CSV file, by line number


def read_recording(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    """Returns the recorded observations as one array `[observations, *shape]` for each entry of `shapes`."""
    readers = {
        ".csv": _read_csv,
        ".tsv": _read_csv,
        ".jsonl": _read_json_lines,
        ".ndjson": _read_json_lines,
        ".npz": _read_npz,
    }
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
            return np.atleast_1d(np.asarray(recorded[key], float))
        except (ValueError, TypeError):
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


def _read_csv(path: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    """Reads one observation a row. The features are the columns that are not skipped, in the file's order.

    Whether a column is skipped depends on that column alone, and never on how many the model needs.
    """
    rows, decimal_comma = _parse_csv(path)
    headers = _pop_headers(rows, decimal_comma)
    num_columns = len(next(iter(rows.values()), []))

    kept: list[int] = []
    skipped: list[str] = []
    for column in range(num_columns):
        cells = [row[column] for row in rows.values() if column < len(row) and row[column].strip()]
        names = [header[column].strip() for header in headers]
        if not cells:
            continue
        if reserved := next(filter(_RESERVED_HEADER.fullmatch, names), None):
            skipped.append(f"column {column + 1}, for its header {reserved!r}")
        elif column == 0 and names and not any(names):
            skipped.append("column 1, which has no header, as a row index")  # as pandas and R write it
        elif all(_parse_number(cell, decimal_comma) is None for cell in cells):
            skipped.append(f"column {column + 1}, since {cells[0]!r:.40} is not a plain number")
        else:
            kept.append(column)

    table = _parse_table(path, rows, kept, decimal_comma)
    if rows and len(kept) != _count_features(shapes):
        message = _describe_wrong_width(path, len(kept), shapes)
        if len(kept) > _count_features(shapes):
            names = [f"{headers[0][column].strip()!r:.40}" for column in kept] if headers else []
            if names:
                message += f" Read as features: {_abridge(names, ', ')}. Delete the columns that are not."
        elif skipped:
            message += (
                f" Skipped: {_abridge(skipped, '; ')}. "
                "A feature's column needs plain numbers, and a header of its own, such as obs_0."
            )
        raise UsageError(message)
    return _split_into_inputs(path, table, shapes)


def _abridge(items: list[str], separator: str) -> str:
    return separator.join(items if len(items) <= 12 else [*items[:6], "...", *items[-6:]])


def _parse_csv(path: Path) -> tuple[Rows, bool]:
    """Returns the rows that are not blank, and whether a comma in a cell can be a decimal mark."""
    text = _read_text(path)
    # The last line holds data, where the first may be a title. A file with decimal commas is separated by
    # tabs or semicolons, so those take precedence.
    last_line = text.strip().rpartition("\n")[2]
    delimiter = next((mark for mark in "\t;" if mark in last_line), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip() and not row[0].lower().startswith("sep="):  # a directive for Excel
                rows[reader.line_num] = row
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it again as CSV.") from None
    return rows, delimiter != ","


def _pop_headers(rows: Rows, decimal_comma: bool) -> list[list[str]]:
    """Removes the titles, comments and headers above the data, and returns those with a cell per column."""
    preamble: list[list[str]] = []
    for line, row in list(rows.items()):
        is_text = row[0].startswith("#") or all(_parse_number(cell, decimal_comma) is None for cell in row)
        # pandas leaves the index without a name, and numbers the columns that have none.
        are_names = all(cell.isdigit() or _parse_number(cell, decimal_comma) is None for cell in row)
        is_pandas_header = not preamble and not row[0].strip() and are_names
        if not (is_text or is_pandas_header):
            break
        preamble.append(rows.pop(line))
    num_columns = len(next(iter(rows.values()), []))
    return [row for row in preamble if len(row) == num_columns]


def _parse_table(path: Path, rows: Rows, columns: list[int], decimal_comma: bool) -> np.ndarray:
    """Returns the numbers in these columns, `[rows, columns]`."""
    num_columns = len(next(iter(rows.values()), []))
    min_cells = max(columns, default=0) + 1
    table = np.zeros((len(rows), len(columns)))
    first_with_mark: dict[str, str] = {}
    for values, (line, row) in zip(table, rows.items(), strict=True):
        if len(row) < min_cells or "".join(row[num_columns:]).strip():
            raise UsageError(f"{path}, line {line} has {len(row)} cells, and the first line {num_columns}.")
        for index, column in enumerate(columns):
            cell = row[column]
            if (value := _parse_number(cell, decimal_comma)) is None:
                raise UsageError(
                    f"{path}, line {line}, column {column + 1}: {cell!r:.40} is not a plain number."
                )
            values[index] = value
            for mark in ".,":
                if mark in cell and mark not in first_with_mark:
                    first_with_mark[mark] = f"{cell!r:.40} (line {line}, column {column + 1})"
    if len(first_with_mark) > 1:
        raise UsageError(
            f"{path} has both {' and '.join(first_with_mark.values())}, so one of the marks may separate "
            "thousands. Save it with one decimal mark, and no thousands separator."
        )
    return table


def _parse_number(cell: str, decimal_comma: bool) -> float | None:
    cell = _BOOLEANS.get(cell.strip().lower(), cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return None
