"""This module lets a request to stop cut short work that can be done again, such as an evaluation.

The trainer opens a block with `interruptible`, and whatever may take long calls `check` as it goes.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

ShouldStop = Callable[[], object]

should_stop: contextvars.ContextVar[ShouldStop | None] = contextvars.ContextVar("should_stop", default=None)


class Interrupted(BaseException):
    """Interrupted ends work that was cut short. It is no `Exception`, so that an env lets it through."""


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
