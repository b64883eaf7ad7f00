"""This module reads the features of a recording from a CSV file, with one observation in each row."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils.console import warn

# A column with one of these headers is a feature only if `--columns` says so. docs/evaluate.md lists them.
# An action may have several columns: action_0, action[1], action.move.
_RESERVED_HEADER = re.compile(
    r"step|t|time|frame|index|episode|reward|done|terminated|truncated"
    r"|action(s|_mask)?([ _]?\d+|\[.*\]|\..+)?",
    re.IGNORECASE,
)
_MISSING_VALUE = re.compile(r"#\S+[!?]|#?N/?A|null|none", re.IGNORECASE)  # such as #DIV/0!
_COMMENT = re.compile(r"#(\s|.*[a-z]|$)")  # a spreadsheet's errors start with # too, but are in capitals
_BOOLEANS = {"true": "1", "false": "0"}
_COLUMNS_HINT = "--columns, by header or by number, as in --columns x,y,speed or --columns 2-4"

Rows = dict[int, list[str]]  # the cells of a file, by line number
Names = list[list[str]]  # for each column, its cell in each header line


def read_features(path: Path, text: str, num_features: int, columns: str | None) -> np.ndarray:
    """Returns the features in a CSV file, `[observations, num_features]`.

    Args:
        text: The contents of the file, which `path` names in messages.
        columns: The value of `--columns`.
    """
    rows, decimal_comma = _split_cells(path, text)
    names = _pop_headers(path, rows, decimal_comma)
    if not rows:
        if lines := text.strip().splitlines():
            raise UsageError(
                f"{path} has no line of numbers. Its last is {lines[-1]!r:.80}. "
                "Write one observation a line, as plain numbers with commas between them."
            )
        return np.zeros((0, num_features))
    if columns is None:
        chosen = _default_columns(path, rows, names, num_features, decimal_comma)
    elif len(chosen := _named_columns(path, columns, names)) != num_features:
        raise UsageError(
            f"--columns names {len(chosen):,} columns, and the model takes {num_features:,} features. "
            "Name one for each, in the model's order."
        )
    return _parse_table(path, rows, chosen, decimal_comma)


def _split_cells(path: Path, text: str) -> tuple[Rows, bool]:
    """Returns the rows that are not blank, and whether a comma in a cell can be a decimal mark."""
    # The last line holds data, where the first may be a title. A file with decimal commas is separated by
    # another mark, so those take precedence.
    lines = [line.strip() for line in text.split("\n")]
    last_line = next((line for line in reversed(lines) if line and not line.startswith("# ")), "")
    delimiter = next((mark for mark in "\t;|, " if mark in last_line), ",")
    if delimiter == " ":  # as numpy.savetxt writes by default, where the # before a header is no cell
        text = "\n".join(re.sub(r"^# +", "#\N{NO-BREAK SPACE}", line) for line in lines)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip() and not row[0].lower().startswith("sep="):  # a directive for Excel
                rows[reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it again as CSV.") from None
    return rows, delimiter != ","


def _pop_headers(path: Path, rows: Rows, decimal_comma: bool) -> Names:
    """Removes the comments, and the titles and headers above the data. Returns the columns' names."""
    preamble: list[list[str]] = []
    for line, row in list(rows.items()):
        has_number = any(_parse_number(cell, decimal_comma) is not None for cell in row)
        is_data = has_number or all(_MISSING_VALUE.fullmatch(cell) for cell in row if cell)
        if is_data and not _COMMENT.match(row[0]):
            break
        preamble.append(rows.pop(line))
    for line in [line for line, row in rows.items() if row[0][:2].strip() == "#"]:
        del rows[line]
    if len(rows) > 1 and _starts_with_numbered_header(path, rows, decimal_comma):
        preamble.append(rows.pop(min(rows)))
    num_columns = len(next(iter(rows.values()), []))
    headers = [row for row in preamble if len(row) == num_columns]
    return [[header[column].lstrip("#").strip() for header in headers] for column in range(num_columns)]


def _starts_with_numbered_header(path: Path, rows: Rows, decimal_comma: bool) -> bool:
    """Returns whether the first row numbers the columns from 0, as pandas does where they have no names."""
    (line, first), *rest = rows.items()
    numbered = [i for i, cell in enumerate(first) if _parse_number(cell, decimal_comma) is not None]
    if not numbered or [first[i] for i in numbered] != [str(n) for n in range(len(numbered))]:
        return False
    if any(_MISSING_VALUE.fullmatch(cell) for cell in first):
        return False
    for column, cell in enumerate(rest[0][1][: len(first)]):
        is_name = column not in numbered and (first[column] or column == 0)
        if is_name and _parse_number(cell, decimal_comma) is not None:
            return True
    if len(numbered) == 1:
        return False
    has_fractions = any(re.search(r"[.,]", row[i]) for _, row in rest for i in numbered if i < len(row))
    cells = f"{path}, line {line}: {_abridge(first, ',')}"
    if has_fractions:
        warn(f"{cells} was read as a header. If it is an observation, write its 0 as 0.0.")
    else:
        warn(f"{cells} was read as an observation. If it is a header, delete it.")
    return has_fractions


def _default_columns(path: Path, rows: Rows, names: Names, count: int, decimal_comma: bool) -> list[int]:
    """Returns the columns that may be features, if there are `count` and they lie side by side."""
    kept: list[int] = []
    skipped: dict[int, str] = {}
    for column, its_names in enumerate(names):
        cells = [row[column] for row in rows.values() if column < len(row) and row[column]]
        if not cells:
            if any(its_names):
                skipped[column] = "which is empty"
        elif reserved := next(filter(_RESERVED_HEADER.fullmatch, its_names), None):
            skipped[column] = f"for its header {reserved!r}"
        elif column == 0 and its_names and not any(its_names):
            skipped[column] = "which has no header, as a row index"  # as pandas and R write it
        elif all(_parse_number(cell, decimal_comma) is None for cell in cells):
            skipped[column] = f"since {cells[0]!r:.40} is not a plain number"
        else:
            kept.append(column)

    labels = [f"{names[i][0]!r:.40}" if any(names[i][:1]) else f"column {i + 1}" for i in kept]
    reading = f"Read as features: {_abridge(labels, ', ') or 'none'}."
    if skipped:
        reading += f" Skipped: {_abridge([f'column {i + 1}, {why}' for i, why in skipped.items()], '; ')}."
    if len(kept) != count:
        _parse_table(path, rows, kept, decimal_comma)  # a damaged line is the likelier cause
        way_out = "Choose the features with"
        if len(kept) < count:
            way_out = "A feature is missing: record all that the model is given."
        if len(kept) < count and skipped:
            way_out += " If a skipped column is one, name them all with"
        hint = f" {_COLUMNS_HINT}." if len(kept) > count or skipped else ""
        raise UsageError(
            f"{path} has {len(kept):,} numbers in each observation, and the model takes {count:,}. "
            f"{reading} {way_out}{hint}"
        )
    if any(kept[0] < column < kept[-1] for column in skipped):
        raise UsageError(
            f"{path} has a skipped column between its features, which may be one of them. {reading} "
            f"Choose the features with {_COLUMNS_HINT}."
        )
    if skipped:
        warn(f"{path} has {len(names):,} columns. {reading} To choose others, give --columns.")
    return kept


def _named_columns(path: Path, columns: str, names: Names) -> list[int]:
    """Returns the indices of the columns that `--columns` lists by header, by number from 1, or by range."""
    words = [word.strip() for word in next(csv.reader(columns.splitlines()), [])]
    headers = [name for its_names in names for name in its_names if name]
    all_are_headers = set(words) <= set(headers)  # a header may be a number too
    chosen: list[int] = []
    for word in words:
        if not all_are_headers and (numbers := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            if not 1 <= first <= last <= len(names):
                raise UsageError(f"--columns has {word}, and {path} has the columns 1 to {len(names):,}.")
            chosen += range(first - 1, last)
            continue
        matching = [column for column, its_names in enumerate(names) if word and word in its_names]
        if not matching:
            hint = suggest(word, headers) if headers else "It has no header, so give numbers, as in 2-4."
            raise UsageError(f"--columns has {word!r}, which is not a column of {path}. {hint}")
        if len(matching) > 1:
            raise UsageError(f"{path} has {len(matching)} columns called {word!r}. Give --columns numbers.")
        chosen += matching
    if len(set(chosen)) < len(chosen):
        raise UsageError(f"--columns {columns} names a column twice. Name each feature once.")
    return chosen


def _abridge(items: Sequence[str], separator: str) -> str:
    return separator.join(items if len(items) <= 12 else [*items[:6], "...", *items[-6:]])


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
    cell = _BOOLEANS.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return None
