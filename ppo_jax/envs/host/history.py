"""Keeps all actions since a batch was reset, so that its first fault can be replayed.

That is the only way back to a fault in an env whose episodes have no seeds of their own.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays

MAX_BYTES = 2**26


class History:
    """The seed of a reset, and the actions of each step after it, as long as they fit in `MAX_BYTES`."""

    def __init__(self, seed: int) -> None:
        self._seed, self._actions, self.steps = seed, bytearray(), 0

    def add(self, buffers: Mapping[str, AgentBuffers]) -> None:
        self.steps += 1
        if len(self._actions) <= MAX_BYTES:
            for held in buffers.values():
                self._actions += held.action_words.data

    def arrays(self) -> Arrays:
        """Returns what `replay` takes. If the actions have outgrown their room, it is nothing."""
        if len(self._actions) > MAX_BYTES:
            return {}
        words = np.frombuffer(self._actions, np.uint32).copy()
        return {"seed": np.array(self._seed), "steps": np.array(self.steps), "action_words": words}


def replay(saved: Arrays, buffers: Mapping[str, AgentBuffers]) -> Iterator[None]:
    """Writes each step's actions into the buffers, and yields for the env to take that step."""
    words = saved["action_words"]
    for _ in range(int(saved["steps"])):
        for held in buffers.values():
            taken, words = np.split(words, [len(held.action_words)])
            if len(taken) < len(held.action_words):
                raise UsageError("The env has other agents than before its fault, so it cannot be replayed.")
            held.action_words[:] = taken
        yield
