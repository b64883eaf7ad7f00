"""Turns signals into requests to save and stop. It does not import jax."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from ppo_jax.training.limits import Stop
from ppo_jax.utils.console import warn

_HANGUP = getattr(signal, "SIGHUP", None)
_ECHO_SECONDS = 0.05  # `timeout` and some launchers send one signal to the process and again to its group

# Set when Python's normal exit would hang. A command then ends its process with `os._exit`.
skip_exit_handlers = threading.Event()


class Aborted(BaseException):
    """Raised for a signal that comes while there was nothing to save."""


def stopping_signals() -> list[int]:
    """Returns the signals that stop training. SIGHUP is not among them under `nohup`, which ignores it."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    return numbers + ([_HANGUP] if _HANGUP and signal.getsignal(_HANGUP) != signal.SIG_IGN else [])


def exit_at_once_on_signals() -> None:
    """Makes a signal end a command at once, before training starts and when it is the second one.

    Every file of a run is published by rename, so this harms nothing.
    """
    if threading.current_thread() is threading.main_thread():
        for number in stopping_signals():
            signal.signal(number, lambda number, _: os._exit(128 + number))


class Signals:
    """A context in which the first stopping signal is noted. A second goes to the old handler.

    Off the main thread Python delivers no signals, and this does nothing.
    """

    def __init__(self, on_first: Callable[[signal.Signals], None]) -> None:
        self.received: signal.Signals | None = None
        self._on_first = on_first
        self._relayed: int | None = None
        self._received_at = 0.0
        self._aborting = False
        self._old_handlers: dict[int, Any] = {}

    @classmethod
    def stopping(cls, stops: Sequence[Stop]) -> Self:
        """Returns a context in which the first signal asks each run to stop, and tells the user."""

        def on_first(received: signal.Signals) -> None:
            for stop in stops:
                stop.request("interrupted")
            warn(f"{received.name}: saving and exporting. A second signal exits at once.")

        return cls(on_first)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._old_handlers = {
                number: signal.signal(number, self._handle) for number in stopping_signals()
            }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """Makes a signal in this block raise `Aborted`, so that it need not wait for the compiler."""
        report = sys.unraisablehook
        # Python drops an exception in a callback of the garbage collector, and reports that.
        if self._old_handlers:
            sys.unraisablehook = lambda dropped: None if dropped.exc_type is Aborted else report(dropped)
        self._aborting = True
        try:
            self.abort_if_asked()
            yield
            self.abort_if_asked()
        finally:
            self._aborting = False
            if self._old_handlers:
                sys.unraisablehook = report

    def abort_if_asked(self) -> None:
        if self._aborting and self.received:
            raise Aborted

    def _handle(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            if self._aborting:
                raise Aborted
            self._on_first(self.received)
        elif number == _HANGUP:  # a closing terminal and its shell send one each, and neither means haste
            return
        elif number != self.received or time.monotonic() - self._received_at > _ECHO_SECONDS:
            self.__exit__()
            signal.raise_signal(number)

    def relay(self, number: int | None) -> None:
        """Notes another process's signal. This one's own, which may follow, is then still a first one."""
        self._relayed = self._relayed or number

    @property
    def cause(self) -> int | None:
        return self.received or self._relayed

    def pass_on(self) -> None:
        """Ends the program, after saving, as the signal would have, in a way that can be caught."""
        if self.cause == signal.SIGINT:
            raise KeyboardInterrupt
        if self.cause:
            raise SystemExit(128 + self.cause)
