"""Signals as requests to save and stop. No jax."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_ECHO_SECONDS = 0.05  # `timeout` and some launchers send one signal to the process and again to its group


class Aborted(BaseException):
    """A signal came while there was nothing to save."""


def exit_at_once_on_signals() -> None:
    """For a command: what a signal does before training starts, and what a second one does.

    Every file of a run is published by rename, so this harms nothing.
    """
    if threading.current_thread() is threading.main_thread():
        for number in STOPPING:
            signal.signal(number, lambda number, _: os._exit(128 + number))


class Signals:
    """Notes the first stopping signal, and leaves a second to whoever handled it before.

    Off the main thread Python delivers no signals, and this does nothing.
    """

    def __init__(self, on_first: Callable[[signal.Signals], None]) -> None:
        self.received: signal.Signals | None = None
        self._on_first = on_first
        self._relayed: int | None = None
        self._received_at = 0.0
        self._aborting = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in STOPPING}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """In this block a signal raises `Aborted`, so that it need not wait for tracing or compiling."""
        report = sys.unraisablehook
        if self._before:  # Python drops an exception in a callback of the garbage collector, and reports that
            sys.unraisablehook = lambda dropped: None if dropped.exc_type is Aborted else report(dropped)
        self._aborting = True
        try:
            self.abort_if_asked()
            yield
            self.abort_if_asked()
        finally:
            self._aborting = False
            if self._before:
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
        """After saving: ends the program as the signal would have, in a way that can be caught."""
        if self.cause == signal.SIGINT:
            raise KeyboardInterrupt
        if self.cause:
            raise SystemExit(128 + self.cause)
