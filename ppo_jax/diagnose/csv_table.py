"""Reads the features of a recording from a CSV file, by the rules in docs/evaluate.md."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils.console import warn

# A column with one of these headers is a feature only if `--columns` says so.
# An action may have several columns: action_0, action[1], action.move.
_RESERVED_HEADER = re.compile(
    r"step|t|time|frame|index|episode|reward|done|terminated|truncated"
    r"|action(s|_mask)?([ _]?\d+|\[.*\]|\..+)?",
    re.IGNORECASE,
)
_MISSING_VALUE = re.compile(r"#\S+[!?]|#?N/?A|null|none", re.IGNORECASE)  # such as #DIV/0!
_COMMENT = re.compile(r"^#( +|$)")
_BOOLEANS = {"true": "1", "false": "0"}
_COLUMNS_HINT = "--columns, by header or by number, as in --columns x,y,speed or --columns 2-4"


def read_features(path: Path, text: str, num_features: int, columns: str | None) -> np.ndarray:
    """Returns the features in a CSV file, `[observations, num_features]`.

    Args:
        text: The contents of the file, which `path` names in messages.
        columns: The value of `--columns`.
    """
    if not text.strip():
        return np.zeros((0, num_features))
    table = _Table(path, text)
    if columns is None:
        return _unskipped_columns(table, num_features)
    if len(chosen := _named_columns(path, columns, table.names)) != num_features:
        raise UsageError(
            f"--columns names {len(chosen):,} columns, and the model takes {num_features:,} features. "
            "Name one for each, in the model's order."
        )
    return table.numbers(chosen)


class _Table:
    """The cells of a CSV file.

    Attributes:
        rows: The observations, by line number.
        names: For each column, its cell in each line above the data that is as wide as the data.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        lines = [line.strip(" ") for line in text.split("\n")]
        # The last line holds data, where the first may be a title. A file with decimal commas is separated by
        # another mark, so those take precedence.
        last_line = next((line for line in reversed(lines) if line.strip() and not _COMMENT.match(line)), "")
        self._delimiter = next((mark for mark in "\t;|, " if mark in last_line), ",")

        self.rows: dict[int, list[str]] = {}
        headers: list[list[str]] = []
        # numpy.savetxt writes its header as a comment. A quote in a comment must not run on into the data.
        bare = (_COMMENT.sub("", line.replace('"', "")) if _COMMENT.match(line) else line for line in lines)
        reader = csv.reader(bare, delimiter=self._delimiter, skipinitialspace=True)
        try:
            for row in ([cell.strip() for cell in cells] for cells in reader if "".join(cells).strip()):
                if not _COMMENT.match(lines[reader.line_num - 1]) and (self.rows or self._is_data(row)):
                    self.rows[reader.line_num] = row
                elif not self.rows:
                    headers.append(row)
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it again as CSV.") from None
        if not self.rows:
            raise UsageError(
                f"{path} has no line of numbers. Its last is {last_line!r:.80}. "
                "Write one observation a line, as plain numbers with commas between them."
            )
        if len(self.rows) > 1 and self._starts_with_numbered_header():
            headers.append(self.rows.pop(min(self.rows)))
        width = len(self.rows[min(self.rows)])
        self.names = [[row[i].lstrip("#") for row in headers if len(row) == width] for i in range(width)]

    def number(self, cell: str) -> float | None:
        cell = _BOOLEANS.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-")
        try:
            return float(cell if self._delimiter == "," else cell.replace(",", "."))
        except ValueError:
            return None

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Returns the values in these columns, `[rows, columns]`."""
        width, last_column = len(self.names), max(columns, default=0)
        table = np.zeros((len(self.rows), len(columns)))
        first_with_mark: dict[str, str] = {}
        for values, (line, row) in zip(table, self.rows.items(), strict=True):
            if len(row) <= last_column or any(row[width:]):
                raise UsageError(
                    f"{self.path}, line {line} has {len(row)} cells, and the first line {width}."
                )
            for index, column in enumerate(columns):
                if (value := self.number(cell := row[column])) is None:
                    raise UsageError(
                        f"{self.path}, line {line}, column {column + 1}: {cell!r:.40} is not a plain number."
                    )
                values[index] = value
                for mark in ".,":
                    if mark in cell and mark not in first_with_mark:
                        first_with_mark[mark] = f"{cell!r:.40} (line {line}, column {column + 1})"
        if len(first_with_mark) > 1:
            raise UsageError(
                f"{self.path} has both {' and '.join(first_with_mark.values())}, so one of the marks may "
                "separate thousands. Save it with one decimal mark, and no thousands separator."
            )
        return table

    def _is_data(self, row: list[str]) -> bool:
        has_number = any(self.number(cell) is not None for cell in row)
        return has_number or all(_MISSING_VALUE.fullmatch(cell) for cell in row if cell)

    def _starts_with_numbered_header(self) -> bool:
        """Returns whether the first row numbers the columns from 0, as pandas does without names."""
        (line, first), *rest = self.rows.items()
        numbers = [cell for cell in first if self.number(cell) is not None or _MISSING_VALUE.fullmatch(cell)]
        if not numbers or numbers != [str(n) for n in range(len(numbers))]:
            return False
        for column, (cell, below) in enumerate(zip(first, rest[0][1], strict=False)):
            if (cell or column == 0) and cell not in numbers and self.number(below) is not None:
                return True  # it also has a name, or the blank header of an index
        if len(numbers) == 1:
            return False
        cells = f"{self.path}, line {line}: {_abridge(first, ',')}"
        values = (cell for _, row in rest for cell in row if self.number(cell) is not None)
        if has_decimals := any(re.search(r"[.,]", cell) for cell in values):
            warn(f"{cells} was read as a header. If it is an observation, write its 0 as 0.0.")
        else:
            warn(f"{cells} was read as an observation. If it is a header, delete it.")
        return has_decimals


def _unskipped_columns(table: _Table, count: int) -> np.ndarray:
    """Returns the values in the columns that may be features, if there are `count` side by side."""
    kept: list[int] = []
    skipped: dict[int, str] = {}
    for column, names in enumerate(table.names):
        cells = [row[column] for row in table.rows.values() if column < len(row) and row[column]]
        if not cells:
            if any(names):
                skipped[column] = "which is empty"
        elif reserved := next(filter(_RESERVED_HEADER.fullmatch, names), None):
            skipped[column] = f"for its header {reserved!r}"
        elif column == 0 and names and not any(names):
            skipped[column] = "which has no header, as a row index"  # as pandas and R write it
        elif all(table.number(cell) is None for cell in cells):
            skipped[column] = f"since {cells[0]!r:.40} is not a plain number"
        else:
            kept.append(column)
    values = table.numbers(kept)  # first, since a damaged line is the likelier cause of a wrong count

    labels = [f"{table.names[i][0]!r:.40}" if any(table.names[i][:1]) else f"column {i + 1}" for i in kept]
    reading = f"Read as features: {_abridge(labels, ', ') or 'none'}."
    if skipped:
        reading += f" Skipped: {_abridge([f'column {i + 1}, {why}' for i, why in skipped.items()], '; ')}."
    way_out = f"Choose the features with {_COLUMNS_HINT}."
    if len(kept) < count:
        way_out = "A feature is missing: record all that the model is given."
        way_out += f" If a skipped column is one, name them all with {_COLUMNS_HINT}." if skipped else ""
    if len(kept) != count:
        raise UsageError(
            f"{table.path} has {len(kept):,} numbers in each observation, and the model takes {count:,}. "
            f"{reading} {way_out}"
        )
    if any(kept[0] < column < kept[-1] for column in skipped):
        raise UsageError(
            f"{table.path} has a skipped column between its features, which may be one of them. "
            f"{reading} {way_out}"
        )
    if skipped:
        warn(f"{table.path} has {len(table.names):,} columns. {reading} To choose others, give --columns.")
    return values


def _named_columns(path: Path, columns: str, names: list[list[str]]) -> list[int]:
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
