"""When a start of the trainer stops before its run is finished. None of this changes what is learned."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ppo_jax.errors import UsageError
from ppo_jax.utils.units import parse_duration

if TYPE_CHECKING:
    from ppo_jax.run.callbacks import Status

Clock = Callable[[], float]  # seconds, as from time.monotonic


@dataclass(frozen=True)
class Limits:
    """The step and the time at which to stop at the latest, and the clock by which training is timed."""

    stop_at_step: int | None
    deadline: float
    clock: Clock

    @classmethod
    def of(cls, stop_at_step: object, time_limit: float | str | None, clock: Clock) -> "Limits":
        """Checks the user's two arguments. The time limit runs from this call."""
        if stop_at_step is not None and not (
            isinstance(stop_at_step, int | float) and 0 <= stop_at_step < 2**63
        ):
            raise UsageError(f"--stop-at-step is {stop_at_step!r}. Give a number of steps, from 0.")
        seconds = math.inf if time_limit is None else parse_duration(time_limit)
        return cls(None if stop_at_step is None else math.ceil(stop_at_step), clock() + seconds, clock)

    def seconds_left(self) -> float:
        return self.deadline - self.clock()


@dataclass
class Stop:
    """Whether a run has been asked to save and stop, and with which status. Any thread may ask."""

    status: "Status | None" = None

    def request(self, status: "Status") -> None:
        self.status = self.status or status
