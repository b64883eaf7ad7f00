"""Reads a run's logs, metrics.jsonl and eval.jsonl. `loggers.jsonl` writes them.

Nothing here but `read_rows` holds a whole log, which may have millions of rows.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"
MAX_SAMPLED_ROWS = 4000
_BLOCK_BYTES = 2**16

# `episode_return` or `<behavior>/episode_return`, but not an env's own metric of that name.
_RETURN_KEY = re.compile(r"((?!env/)[^/]+/)?episode_return")

Row = dict[str, Any]


class LogLine(NamedTuple):
    """One line of a log file."""

    row: Row | None  # None if the line is damaged or incomplete
    end: int  # the offset in bytes at which the next line starts


def iter_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yields a log's rows. A half-written line is left out, so this is safe while a trainer writes."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        yield from filter(None, map(parse_row, file))


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    return list(iter_rows(path))


def sample_rows(path: Path) -> list[Row]:
    """Returns all rows of a short log, or `MAX_SAMPLED_ROWS` spread evenly from the first to the last."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        lines = list(itertools.islice(file, MAX_SAMPLED_ROWS + 1))
        if len(lines) <= MAX_SAMPLED_ROWS:
            return list(filter(None, map(parse_row, lines)))
        size, lines = file.seek(0, os.SEEK_END), lines[:1]
        for index in range(1, MAX_SAMPLED_ROWS - 1):
            file.seek(size * index // (MAX_SAMPLED_ROWS - 1))
            file.readline()  # the rest of the line that the offset falls in
            lines.append(file.readline())
        rows = filter(None, [*map(parse_row, lines), next(rows_backwards(path), None)])
        return list({row["step"]: row for row in rows}.values())
    return []


def lines_backwards(path: Path) -> Generator[LogLine, None, None]:
    """Yields every line of a log, damaged or not, from the last to the first. A missing file has none."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        unread = b""  # the file from `start` to `end`
        while end:
            if (newline := unread.rfind(b"\n", 0, -1)) < 0 and start:
                size = min(start, max(_BLOCK_BYTES, len(unread)))
                start = file.seek(start - size)
                unread = file.read(size).ljust(size) + unread  # a resumed run may have shortened the file
                continue
            unread, line = unread[: newline + 1], unread[newline + 1 :]
            yield LogLine(parse_row(line), end)
            end -= len(line)


def rows_backwards(path: Path) -> Iterator[Row]:
    return (line.row for line in lines_backwards(path) if line.row)


def parse_row(line: bytes) -> Row | None:
    """Returns a line's row, or None if it is damaged or incomplete."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def last_return(newest_first: Iterable[Row]) -> float | None:
    """Returns the last episode return that was logged. With several behaviors, it is the mean of theirs."""
    for row in newest_first:
        returns = [value for key, value in row.items() if _RETURN_KEY.fullmatch(key)]
        if returns and None not in returns:
            return sum(returns) / len(returns)
    return None
