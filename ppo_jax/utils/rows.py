"""Finds the row of a recording in which a check of `space_checks` first fails."""

from collections.abc import Callable

import numpy as np

_CHUNK_VALUES = 2**22  # a check makes copies of what it is given, and a recording may fill the memory


def first_bad_row(check: Callable[[np.ndarray], str | None], rows: np.ndarray) -> tuple[int, str] | None:
    """Returns the index of the first of `rows` that `check` describes, and the description."""
    chunk_rows = max(_CHUNK_VALUES // max(rows[:1].size, 1), 1)
    for start in range(0, len(rows), chunk_rows):
        end = min(start + chunk_rows, len(rows))
        if not check(rows[start:end]):
            continue
        while end - start > 1:
            middle = (start + end) // 2
            start, end = (start, middle) if check(rows[start:middle]) else (middle, end)
        return start, str(check(rows[start]))
    return None
