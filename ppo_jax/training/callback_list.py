"""Calls a run's callbacks, always on the training thread."""

import math
import queue
from collections.abc import Mapping, Sequence

from ppo_jax.envs.host.metrics import as_number
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import CALLBACK_PREFIX, STOP, Callback
from ppo_jax.run.logs import Row
from ppo_jax.training.limits import Stop
from ppo_jax.utils.json import json_safe


class CallbackList:
    """The callbacks of one run.

    A callback that raises stops the run, and `check` then raises its error. Raising it at once would leave
    the rest of a dispatch's rows out of the logs, and so its state could not be saved.
    """

    def __init__(self, callbacks: Sequence[Callback], stop: Stop) -> None:
        self._callbacks, self._stop = list(callbacks), stop
        self._posted: queue.SimpleQueue[tuple[str, tuple[object, ...]]] = queue.SimpleQueue()
        self._raised: Exception | None = None

    def add(self, callback: Callback) -> None:
        self._callbacks.append(callback)

    def call(self, event: str, *args: object) -> None:
        """Calls the method `event` of each callback."""
        for callback in self._callbacks:
            try:
                if getattr(callback, event)(*args) is STOP:
                    self._stop.request("stopped")
            except Exception as error:
                self._defer(error)

    def extend(self, method: str, row: Row) -> Row:
        """Returns a row with the metrics that the method `method` of each callback adds to it."""
        extended = dict(row)
        for callback in self._callbacks:
            if getattr(getattr(callback, method), "__func__", None) is getattr(Callback, method):
                continue  # it adds none, and copying the row for it takes time
            try:
                added = getattr(callback, method)(json_safe(extended))
                extended |= _checked_metrics(added, f"{type(callback).__name__}.{method}")
            except Exception as error:
                self._defer(error)
        return extended

    def post(self, event: str, *args: object) -> None:
        """Queues an event for `deliver`. Any thread may call it."""
        self._posted.put((event, args))

    def deliver(self) -> None:
        """Calls the callbacks for the events that other threads have posted."""
        while not self._posted.empty():
            event, args = self._posted.get()
            self.call(event, *args)

    def check(self) -> None:
        if self._raised:
            raise self._raised

    def _defer(self, error: Exception) -> None:
        self._raised = self._raised or error
        self._stop.request("failed")


def _checked_metrics(added: object, source: str) -> dict[str, float]:
    """Returns a callback's metrics by their keys in the logs."""
    if added is None:
        return {}
    if not isinstance(added, Mapping):
        raise UsageError(f"{source} returned {added!r:.200}. Return a dict of numbers by name, or None.")
    metrics = {}
    for name, value in added.items():
        # `callback/episode_return` would be read as the return of a behavior.
        if not isinstance(name, str) or name in ("", "episode_return"):
            raise UsageError(f"{source} cannot call a metric {name!r}. Give it another name, as a string.")
        if (number := math.nan if value is None else as_number(value)) is None:
            raise UsageError(f"{source} gave {value!r:.200} for {name}. Give one number, a bool or None.")
        metrics[CALLBACK_PREFIX + name] = number
    return metrics
