"""Makes one `OSError` of a write that has failed inside orbax.

Each of its threads logs such a failure with a traceback, and tensorstore prints another for each array that
was still being written. The error itself reaches the caller too.
"""

import contextlib
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator

_writing = threading.Event()  # it stays set after a failure, whose echoes come later
_report_unraisable = sys.unraisablehook


@contextlib.contextmanager
def as_one_error() -> Iterator[None]:
    _writing.set()
    try:
        yield
    except ValueError as error:
        if not (code := re.search(r"os_error_code='(\d+)'", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    _writing.clear()


def _is_news(record: logging.LogRecord) -> bool:
    return not (_writing.is_set() and record.exc_info and "orbax" in record.pathname + record.getMessage())


def _on_unraisable(dropped: "sys.UnraisableHookArgs") -> None:
    if not (_writing.is_set() and str(dropped.exc_value) == "Event loop is closed"):
        _report_unraisable(dropped)


sys.unraisablehook = _on_unraisable
for _name in ("absl", "asyncio"):
    logging.getLogger(_name).addFilter(_is_news)
