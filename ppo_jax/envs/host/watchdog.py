"""Interrupts an env in the trainer's own process that hangs, or that holds up a stop."""

import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ppo_jax.utils import interrupts

TICK_SECONDS = 0.1  # time is counted in ticks, so that a suspended job does not wake to a timeout
_GRACE_TICKS = 10  # that an env gets to finish its step, once training is to stop
_ALARM = getattr(signal, "SIGURG", None)  # which nothing else uses, and which is ignored by default


class EnvTimeout(BaseException):
    """Carries the stack of the call that it interrupted. `except Exception` lets it through."""


def describe_timeout(timeout: float, stack: str) -> str:
    """Returns a clause that follows the env's name. `stack` has the innermost call last."""
    return (
        f"did not answer for {timeout:g} s. If it is only slow, raise env.timeout_seconds. "
        f"It was here:\n\n{stack}"
    )


class Watchdog:
    """Raises `EnvTimeout` on the main thread once `progress` has stood still for the timeout.

    Python runs a signal's handler only there, so elsewhere this does nothing.

    Args:
        progress: Returns a value that changes as work goes on, or None while there is nothing to wait for.

    Attributes:
        should_stop: That of the work under way. Once it has been true for a second, `Interrupted` is raised.
    """

    def __init__(self, timeout: float | None, progress: Callable[[], object]) -> None:
        self._timeout, self._progress = timeout, progress
        self._closed = threading.Event()
        self._stuck_at: object = None
        self.should_stop: interrupts.ShouldStop | None = None
        self._armed = bool(_ALARM) and threading.current_thread() is threading.main_thread()
        if self._armed and _ALARM:
            self._previous_handler: Any = signal.signal(_ALARM, self._interrupt)
            threading.Thread(target=self._watch, name="ppo_jax watchdog", daemon=True).start()

    def _watch(self) -> None:
        assert _ALARM
        previous, ticks, stopping_ticks = None, 0, 0
        while not self._closed.wait(TICK_SECONDS):
            progress, should_stop = self._progress(), self.should_stop
            ticks = ticks + 1 if progress is not None and progress == previous else 0
            stopping_ticks = (
                stopping_ticks + 1 if progress is not None and should_stop and should_stop() else 0
            )
            previous = progress
            if self._timeout and ticks * TICK_SECONDS >= self._timeout:
                self._stuck_at, ticks = progress, 0
            elif stopping_ticks < _GRACE_TICKS:
                continue
            signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if (progress := self._progress()) is not None:
            if self._stuck_at == progress:
                raise EnvTimeout("".join(traceback.format_stack(frame, limit=12)))
            interrupts.check()
        if callable(self._previous_handler):  # another watchdog's
            self._previous_handler(number, frame)

    def close(self) -> None:
        self._closed.set()
        if self._armed and _ALARM and signal.getsignal(_ALARM) == self._interrupt:
            signal.signal(
                _ALARM, signal.SIG_DFL if self._previous_handler is None else self._previous_handler
            )
        self._armed = False
