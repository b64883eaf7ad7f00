"""What a fault of an env is, and how many of them are too many. It holds for JAX envs and host envs alike.

A fault is a NaN or an infinity in an observation or a reward, an exception, a hang or a dead process. It
costs the episode that it happens in, and no more.
"""

import collections
from typing import NamedTuple

import numpy as np

from ppo_jax.errors import TrainingError
from ppo_jax.spaces import Arrays

FILE = "fault.npz"  # in a run
GOING_ON = (
    "That episode is cut short at its last good step, and the env starts again. "
    "Later faults are only counted."
)
_REMEMBERED = 1000  # calls of `FaultRate.add` that had a fault
_EVIDENCE = 14.0  # a rate at the limit shows this log likelihood ratio about once in a million times


class Fault(NamedTuple):
    """One fault: a message that names its cause and its env, and the arrays from which it can be replayed."""

    cause: str
    replay: Arrays

    def to_arrays(self) -> Arrays:
        return {"cause": np.array(self.cause), **self.replay}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Fault":
        return cls(str(arrays["cause"]), {name: x for name, x in arrays.items() if name != "cause"})


class EnvFailed(TrainingError):
    """Stops training or play at a fault, as the env is allowed none or has had too many."""

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.fault = fault


class FaultRate:
    """Decides whether a share above `limit` of the recent episodes has ended in a fault, beyond chance.

    It tests every stretch that reaches up to now, so a broken env is found after a few episodes, and one that
    is just past the limit after many. Running episodes count as sound, since the faulty ones end first.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._entries = collections.deque[tuple[int, int, int]](maxlen=_REMEMBERED)
        self._sound = 0

    def add_sound(self, episodes: int) -> None:
        self._sound += episodes

    def add(self, episodes: int, faults: int, running: int) -> str | None:
        """Counts the episodes that some faults have ended. Returns a sentence if training is to stop.

        Args:
            faults: Fewer than `episodes` if one has ended many, as a dead game does. Each is one piece of
                evidence.
        """
        if not self.limit:
            return "The first fault stops it, as it does with env.exclusive, and with env.max_fault_rate=0."
        self._entries.appendleft((episodes, faults, episodes + self._sound))
        self._sound = 0
        faulty, events, ended = np.cumsum(self._entries, 0).T
        total = ended + running
        share = np.clip(faulty / total, self.limit, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            divergence = sum(
                np.nan_to_num(p * np.log(p / q))
                for p, q in ((share, self.limit), (1 - share, 1 - self.limit))
            )
        evidence = divergence * total * events / faulty
        if evidence[worst := evidence.argmax()] <= _EVIDENCE:
            return None
        return (
            f"{faulty[worst]:,} of the last {ended[worst]:,} episodes have ended in a fault, and "
            f"env.max_fault_rate is {self.limit:g}. Mend the env, or raise that."
        )


def joined(cause: str, sentence: str) -> str:
    """Returns a fault's cause, which may end in a traceback or a game's output, with a sentence after it."""
    return f"{cause}\n{sentence}" if cause.endswith("\n") else f"{cause.rstrip('.')}. {sentence}"
