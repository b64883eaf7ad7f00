"""What a person sees during a run: a bar on a terminal, plain lines elsewhere, and messages around them."""

import contextlib
import contextvars
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

_ERASE = "\r\x1b[2K"


class _Screen:
    """The process's stdout and stderr, with at most one bar, on the last line.

    rich only renders. Its Live display hides the cursor until a clean exit, swaps sys.stdout for every
    thread, and exits the process when a pipe closes.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # reentrant, since a signal handler may speak
        self.owner: object | None = None
        self.bar = ""

    def print(self, stream: TextIO | None, text: str) -> None:
        with self.lock:
            if self.bar:
                _write(sys.stdout, _ERASE)
            _write(stream, f"{text}\n")
            if self.bar:
                _write(sys.stdout, self.bar)

    def draw(self, bar: str) -> None:
        with self.lock:
            self.bar = bar
            _write(sys.stdout, f"\r{bar}")

    def release(self) -> None:
        with self.lock:
            if self.bar:
                _write(sys.stdout, "\n")
            self.owner, self.bar = None, ""


_screen = _Screen()
_muted: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("muted", default=None)


@contextlib.contextmanager
def muted(on_warning: Callable[[str], None]) -> Iterator[None]:
    """For a trainer that another speaks for: this thread shows nothing, and hands its warnings over."""
    token = _muted.set(on_warning)
    try:
        yield
    finally:
        _muted.reset(token)


def info(text: str) -> None:
    """Prints plain text to stdout, above the bar if one is showing."""
    if not _muted.get():
        _screen.print(sys.stdout, text)


def warn(text: str) -> None:
    """Prints `warning: text` to stderr, above the bar if one is showing."""
    if on_warning := _muted.get():
        contextvars.Context().run(on_warning, text)
    else:
        _screen.print(sys.stderr, f"warning: {text}")


def _write(stream: TextIO | None, text: str) -> None:
    """Writes and flushes. Output that nobody can read any more is no reason to stop training."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):
            # Otherwise Python's own flush at exit fails as well, and turns the exit status into 120.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    except (ValueError, RuntimeError):  # closed, or entered again by a signal handler
        pass
