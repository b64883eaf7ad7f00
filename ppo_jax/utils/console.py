"""Prints messages for the user, and keeps a status line such as a progress bar below them.

`info` and `warn` log to the logger "ppo_jax". Its handler prints information to stdout and warnings to
stderr, as plain text. An application that wants a copy adds its own handler to that logger. The messages do
not reach the root logger, whose handlers would print them a second time.
"""

import contextlib
import contextvars
import errno
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO, cast

from rich.console import Console, RenderableType
from rich.live import Live
from rich.padding import Padding

from ppo_jax.utils import variables

# Inside `muted`, this holds the function that receives the warnings.
_on_warning: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar(
    "on_warning", default=None
)


def info(text: str) -> None:
    """Prints plain text to stdout, above the status line if there is one."""
    if not _on_warning.get():
        _log(logging.INFO, text)


def warn(text: str) -> None:
    """Prints `warning: text` to stderr, above any status line. A signal handler may call it."""
    if on_warning := _on_warning.get():
        contextvars.Context().run(on_warning, text)  # in an unmuted context, so that it can call `warn`
    else:
        _log(logging.WARNING, text)


@contextlib.contextmanager
def muted(on_warning: Callable[[str], None]) -> Iterator[None]:
    """Hides all output of the current contextvars context, and passes its warnings to `on_warning`.

    Other threads are not affected. It is for a run whose progress is reported by a sweep or by another host.
    """
    token = _on_warning.set(on_warning)
    try:
        yield
    finally:
        _on_warning.reset(token)


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[RenderableType], None] | None]:
    """Reserves the terminal's last line, and yields a function that draws a one-line renderable on it.

    Yields None if stdout is not a terminal, the output is muted, or the line is reserved already.
    """
    if _on_warning.get() or not _terminal_width() or not _handler.start_status_line():
        yield None
        return
    try:
        yield _handler.draw_status_line
    finally:
        _handler.stop_status_line()


def _log(level: int, text: str) -> None:
    # These messages are the program's output, so an application's logging setup must not lose them.
    # `dictConfig` removes handlers, and `Logger.log` obeys `logging.disable` and `Logger.disabled`.
    _logger.addHandler(_handler)
    _logger.callHandlers(_logger.makeRecord(_logger.name, level, __file__, 0, text, (), None))


def _terminal_width() -> int | None:
    """Returns the width of stdout, or None unless it is a terminal that can redraw a line."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stdout is None, closed, or not a file
        if sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return None


class _TolerantStream:
    """Drops text that a stream cannot take, since lost output is no reason to stop training.

    rich would exit the process when a pipe closes, and raise when a terminal does.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        if self._stream is None:
            return
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                # Otherwise Python's own flush at exit fails as well, and turns the exit status into 120.
                with contextlib.suppress(OSError), open(os.devnull, "wb") as devnull:
                    os.dup2(devnull.fileno(), self._stream.fileno())
        except (ValueError, RuntimeError):  # it is closed, or a signal handler interrupted a write to it
            pass

    def flush(self) -> None:
        """Does nothing, since every write is flushed."""


class _VisibleCursorConsole(Console):
    """A console that never hides the cursor, which would stay hidden if the process were killed."""

    def show_cursor(self, show: bool = True) -> bool:
        return False


class _ConsoleHandler(logging.Handler):
    """Prints records above the status line, which rich draws.

    Messages do not go through rich, which would send warnings to stdout, and change tabs and control codes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._live: Live | None = None
        self._status: RenderableType = ""

    def createLock(self) -> None:
        # Messages and the status line share one reentrant lock. With two, a signal handler that warns while
        # its thread draws could deadlock with another thread's message.
        self.lock = self._output_lock = threading.RLock()  # type: ignore[assignment]

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.INFO:  # debugging output is for the application's handlers
            logging.root.handle(record)
            return
        stream, prefix, message = sys.stdout, "", record.getMessage()
        if record.levelno >= logging.WARNING:  # which may quote an env's exception
            stream, prefix, message = sys.stderr, "warning: ", variables.hidden(message)
        if self._live:
            self._live.update("", refresh=True)
        _TolerantStream(stream).write(f"{prefix}{message}\n")
        if self._live:
            self._live.update(self._status, refresh=True)

    def start_status_line(self) -> bool:
        """Returns False if there is one already."""
        with self._output_lock:
            if self._live:
                return False
            stdout = cast(TextIO, _TolerantStream(sys.stdout))
            console = _VisibleCursorConsole(
                file=stdout, force_terminal=True, force_interactive=True, force_jupyter=False
            )
            # With these options rich starts no thread, and leaves the process's streams alone.
            self._status = ""
            self._live = Live(
                console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
            return True

    def draw_status_line(self, status: RenderableType) -> None:
        with self._output_lock:
            if self._live and (width := _terminal_width()):
                self._live.console.width = width
                # It is padded to the full width, so that a user's `print` wraps onto a new line.
                self._status = Padding(status, 0, expand=True)
                self._live.update(self._status, refresh=True)

    def stop_status_line(self) -> None:
        with self._output_lock:
            live, self._live = self._live, None
            if live:
                live.stop()


_handler = _ConsoleHandler()
_logger = logging.getLogger("ppo_jax")
_logger.addHandler(_handler)
_logger.propagate = False
