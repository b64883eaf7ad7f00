"""This module reads a run's logs, metrics.jsonl and eval.jsonl. `loggers.jsonl` writes them."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"

# `episode_return` or `<behavior>/episode_return`, but not an env's own metric of that name.
_RETURN_KEY = re.compile(r"((?!env/)[^/]+/)?episode_return")

Row = dict[str, Any]


class LogLine(NamedTuple):
    """A LogLine is one line of a log file."""

    row: Row | None  # None if the line is damaged or incomplete
    end: int  # the offset in bytes at which the next line starts


def read_lines(path: Path) -> Iterator[LogLine]:
    """Yields every line of a log, damaged or not. A missing file has no lines."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    end = 0
    for line in io.BytesIO(content):
        end += len(line)
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        is_row = isinstance(row, dict) and isinstance(row.get("step"), int)
        yield LogLine(row if is_row else None, end)


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """Returns a log's rows. A half-written line is left out, so this is safe while a trainer writes."""
    return [line.row for line in read_lines(Path(path)) if line.row is not None]


def last_return(rows: Sequence[Row]) -> float | None:
    """Returns the last episode return that was logged. With several behaviors, it is the mean of theirs."""
    for row in reversed(rows):
        returns = [value for key, value in row.items() if _RETURN_KEY.fullmatch(key)]
        if returns and None not in returns:
            return sum(returns) / len(returns)
    return None
