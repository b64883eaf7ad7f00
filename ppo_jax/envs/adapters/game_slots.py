"""Gives the agents of a game's copies their rows in a behavior's buffers."""

import heapq
from collections.abc import Sequence

import numpy as np

AgentKey = tuple[int, int]  # the index of its copy, and its id there


class GameSlots:
    """Numbers the agents of one behavior that are in an episode, using the lowest free numbers."""

    def __init__(self) -> None:
        self._by_agent: dict[AgentKey, int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._by_agent)

    def take(self, agents: Sequence[AgentKey]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each agent's slot, and whether it had one already."""
        by_agent = self._by_agent
        slots = np.array([by_agent.get(agent, -1) for agent in agents])
        had_one = slots >= 0
        for i in np.flatnonzero(~had_one).tolist():
            slots[i] = by_agent[agents[i]] = heapq.heappop(self._free) if self._free else len(by_agent)
        return slots, had_one

    def release(self, agent: AgentKey) -> int | None:
        if (slot := self._by_agent.pop(agent, None)) is not None:
            heapq.heappush(self._free, slot)
        return slot

    def of_copy(self, index: int) -> np.ndarray:
        return np.array([slot for (copy, _), slot in self._by_agent.items() if copy == index], np.int64)

    def release_copy(self, index: int) -> None:
        for agent in [agent for agent in self._by_agent if agent[0] == index]:
            self.release(agent)
