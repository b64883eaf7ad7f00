"""metrics.jsonl and eval.jsonl: the record of a run, from which every curve is drawn."""

import io
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"

Row = dict[str, Any]


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """The rows of a log, or none if it is missing. Safe beside a trainer: a torn line is left out."""
    return [row for row, _ in _lines(Path(path)) if row is not None]


def last_return(rows: Sequence[Row]) -> float | None:
    """With several behaviors, the mean of theirs."""
    for row in reversed(rows):
        found = [x for key, x in row.items() if re.fullmatch(r"((?!env/)[^/]+/)?episode_return", key)]
        if found and None not in found:
            return sum(found) / len(found)
    return None


def strict(row: Mapping[str, Any]) -> Row:
    """The row with Python's numbers in place of numpy's, and None for NaN and infinity."""
    values = {key: value.item() if hasattr(value, "item") else value for key, value in row.items()}
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


def _lines(path: Path) -> Iterator[tuple[Row | None, int]]:
    """Each line's row, or None if it is not one, and the offset of the line's end."""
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
        yield row if isinstance(row, dict) and isinstance(row.get("step"), int) else None, end
