"""Counts a host env's faults, tells the user of the first, and says when they are too many."""

from collections.abc import Callable, Sequence

import numpy as np

from ppo_jax.envs.faults import GOING_ON, EnvFailed, Fault, FaultRate, joined
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.checks import WHOLE_BATCH, EnvError
from ppo_jax.utils.console import warn

_TRIES = 10  # to start an env again after a fault
_TRIES_AT_FIRST = 3  # for a batch that has yet to take a sound step


class FaultCount:
    """Follows one batch. Its methods take the buffers of the behaviors whose episodes are counted.

    Attributes:
        episodes: Those so far that have ended in a fault.
        first: The first fault.
    """

    def __init__(self, max_rate: float) -> None:
        self.episodes, self._rate = 0, FaultRate(max_rate)
        self.first: Fault | None = None
        self._early_faults: int | None = 0  # None from the first sound step on

    def forget_rate(self) -> None:
        """Is called at a reset. Each evaluation plays the same episodes, so theirs are no new evidence."""
        self._rate = FaultRate(self._rate.limit)

    def add_step(self, counted: Sequence[AgentBuffers], envs: np.ndarray | None) -> None:
        """Counts the sound episodes that a step has ended, in all envs or those numbered."""
        for buffers in counted:
            if self._early_faults is not None and not buffers.faulted.all():
                self._early_faults = None
            if 1 in buffers.done.tobytes():
                is_sound = (buffers.done & ~buffers.faulted)[:: buffers.layout.agents]
                self._rate.add_sound(int((is_sound if envs is None else is_sound[envs]).sum()))

    def add(
        self,
        counted: Sequence[AgentBuffers],
        failures: Sequence[EnvError],
        tries: int,
        describe: Callable[[], Fault],
    ) -> None:
        """Counts faults that came together, after so many `tries` to start again. It raises to stop."""
        running = sum(len(buffers) // buffers.layout.agents for buffers in counted)
        episodes = sum(_episodes_ended_by(failure, running) for failure in failures)
        self.episodes += episodes
        reason = self._rate.add(episodes, 1, running)
        if self._early_faults is not None and episodes >= running:
            self._early_faults += 1
            if self._early_faults >= _TRIES_AT_FIRST:
                reason = reason or "It has failed each time since it was made."
        if tries >= _TRIES:
            reason = reason or f"It could not be started again in {_TRIES} tries."
        if reason:
            fault = describe()
            saved = fault if fault.replay else self.first or fault  # some envs can replay only their first
            raise EnvFailed(joined(fault.cause, reason), saved) from failures[0].__cause__
        if not self.first:
            self.first = describe()
            warn(joined(self.first.cause, GOING_ON))


def _episodes_ended_by(failure: EnvError, running: int) -> int:
    if failure.slots is not None:
        return max(sum(map(len, failure.slots.values())), 1)
    return running if failure.row == WHOLE_BATCH else 1
