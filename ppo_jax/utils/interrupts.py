"""Lets a request to stop cut short work that can be done again, such as an evaluation.

The trainer opens a block with `interruptible`, and whatever may take long calls `check` as it goes.
"""

import contextlib
import contextvars
import signal
from collections.abc import Callable, Iterator

ShouldStop = Callable[[], object]

should_stop: contextvars.ContextVar[ShouldStop | None] = contextvars.ContextVar("should_stop", default=None)


class Interrupted(BaseException):
    """Ends work that was cut short. It is no `Exception`, so that an env lets it through."""


@contextlib.contextmanager
def interruptible(condition: ShouldStop | None) -> Iterator[None]:
    """Makes `check` raise in this block once `condition` is true. Any thread may call that, often."""
    token = should_stop.set(condition)
    try:
        yield
    finally:
        should_stop.reset(token)


def check() -> None:
    """Raises `Interrupted` if the enclosing `interruptible` block is to stop."""
    if (condition := should_stop.get()) and condition():
        raise Interrupted


def leave_signals_to_the_trainer() -> None:
    """Runs in a worker of a user's vector env, which the trainer needs until it has saved.

    A terminal or a scheduler signals every process of a job. SIGTERM still ends the worker, as its owner
    expects, but without a handler that it may have inherited.
    """
    for name in ("SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
