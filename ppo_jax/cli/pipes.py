"""Lets a command finish when the reader of its output has gone, as in `ppo-jax ... | head`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _PipeStream:
    """Acts as stdout or stderr, except that it discards its output once its pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_if_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_if_closed():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_if_closed(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            # Otherwise Python's own flush at exit fails too, and turns the exit status into 120.
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Makes every `print` safe, also those of a user's env. The failure of any other pipe is still raised."""
    stdout: Any = sys.stdout and _PipeStream(sys.stdout)
    stderr: Any = sys.stderr and _PipeStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            for stream in filter(None, (stdout, stderr)):
                with contextlib.suppress(OSError, ValueError):  # Python reports these at exit
                    stream.flush()
