"""A timeout for envs that step in the trainer's own process."""

import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

TICK_SECONDS = 0.1  # time is counted in ticks, so that a suspended job does not wake to a timeout
_ALARM = getattr(signal, "SIGURG", None)  # which nothing else uses, and which is ignored by default


class EnvTimeout(BaseException):
    """Carries the stack of the call that it interrupted. An env's `except Exception` lets it through."""


def hang(timeout: float, stack: str) -> str:
    """As a clause. `stack` has the innermost call last."""
    return (
        f"did not answer for {timeout:g} s. If it is only slow, raise env.timeout_seconds. "
        f"It was here:\n\n{stack}"
    )


class Watchdog:
    """Raises `EnvTimeout` on the main thread once `progress` has stood still for the timeout.

    Python runs a signal's handler only there, so elsewhere this does nothing.

    Args:
        progress: None while there is nothing to wait for.
    """

    def __init__(self, timeout: float | None, progress: Callable[[], object]) -> None:
        self._timeout, self._progress = timeout, progress
        self._closed = threading.Event()
        self._stuck_at: object = None
        self._armed = bool(timeout and _ALARM) and threading.current_thread() is threading.main_thread()
        if self._armed and _ALARM:
            self._before: Any = signal.signal(_ALARM, self._interrupt)
            threading.Thread(target=self._watch, name="ppo_jax watchdog", daemon=True).start()

    def _watch(self) -> None:
        assert self._timeout and _ALARM
        last, ticks = None, 0
        while not self._closed.wait(TICK_SECONDS):
            now = self._progress()
            last, ticks = now, ticks + 1 if now is not None and now == last else 0
            if ticks * TICK_SECONDS >= self._timeout:
                self._stuck_at, ticks = now, 0
                signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._stuck_at is not None and self._stuck_at == self._progress():
            raise EnvTimeout("".join(traceback.format_stack(frame, limit=12)))
        if callable(self._before):  # another watchdog's
            self._before(number, frame)

    def close(self) -> None:
        self._closed.set()
        if self._armed and _ALARM and signal.getsignal(_ALARM) == self._interrupt:
            signal.signal(_ALARM, signal.SIG_DFL if self._before is None else self._before)
        self._armed = False
