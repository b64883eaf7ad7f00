"""A background thread with a queue of jobs, whose failure reaches the caller."""

import collections
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ppo_jax.errors import TrainingError

Job = TypeVar("Job")


class JobThread(Generic[Job]):
    """Runs jobs in order on its own thread. After one fails it runs no more, and `check` raises.

    Attributes:
        longest: The seconds that the slowest job took.
    """

    def __init__(self, name: str, work: Callable[[Job], None]) -> None:
        self._name, self._work = name, work
        self._waiting: collections.deque[Job] = collections.deque()
        self._current: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None
        self.longest = 0.0
        self._thread = threading.Thread(target=self._run_jobs, name=f"ppo_jax {name}", daemon=True)
        self._thread.start()

    def submit(self, job: Job, revise: Callable[[list[Job]], list[Job]] = list) -> None:
        """Queues a job. `revise` gets the jobs that are still waiting, and returns those to keep."""
        with self._changed:
            self._waiting = collections.deque([*revise(list(self._waiting)), job])
            self._changed.notify()

    def unfinished(self) -> list[Job]:
        """Returns the job under way, if any, and then those that are waiting."""
        with self._changed:
            return [*self._current, *self._waiting]

    def check(self) -> None:
        """Raises TrainingError if a job has failed."""
        if (error := self._error) is None:
            return
        if type(error) is TrainingError:
            raise error
        cause = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        raise TrainingError(f"The {self._name} failed: {cause}") from error

    def close(self, abandon: bool = False) -> None:
        """Waits for all jobs, or with `abandon` for just the one under way."""
        with self._changed:
            self._closed = True
            if abandon:
                self._waiting.clear()
            self._changed.notify()
        while self._thread.is_alive():
            self._thread.join(0.05)  # in slices, so that signal handlers run on every platform

    def _run_jobs(self) -> None:
        while True:
            with self._changed:
                self._current.clear()
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                self._current.append(self._waiting.popleft())
            started = time.monotonic()
            try:
                self._work(self._current[0])
            except BaseException as error:
                self._error = error
                return
            self.longest = max(self.longest, time.monotonic() - started)
