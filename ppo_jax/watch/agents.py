"""Follows each agent of the episode that a panel plays, so that the page can show any of them."""

from typing import NamedTuple

import numpy as np

from ppo_jax.inference.actors import OnnxActor
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.spaces import Arrays

_MOST_LISTED = 1024  # of one behavior, since the page gets the list at every frame


class Agent(NamedTuple):
    """An agent of the first env. In a game it stands for whichever agent has the slot."""

    behavior: str
    slot: int


class Decision(NamedTuple):
    """What an agent observed and what its model gave, as a `row` of arrays. A random one has no outputs."""

    obs: Arrays
    outputs: Arrays
    row: int


class Agents:
    """Keeps who is in play, and each agent's return and last decision. Call `look` after each step.

    Attributes:
        returns: By behavior, `[slots]`.
        decisions: The last of each agent in play that has made one.
    """

    def __init__(self, runner: EpisodeRunner) -> None:
        self._runner, self._env = runner, runner.env
        self.returns: dict[str, np.ndarray] = {}
        self.decisions: dict[Agent, Decision] = {}
        self._in_play: dict[str, np.ndarray] = {}
        self.look()

    def look(self) -> None:
        """Reads the last step. A game shows an agent only as it decides, and as it ends."""
        lockstep = self._env.info.lockstep
        for name, buffers in self._env.buffers.items():
            was_in_play = self._in_play.get(name, np.zeros(0, bool))
            used = np.flatnonzero(buffers.decides).max(initial=len(was_in_play) - 1) + 1
            count = buffers.layout.agents if lockstep else used
            added = (0, count - len(was_in_play))
            was_in_play = np.pad(was_in_play, added)
            stays = was_in_play & ~(buffers.terminated | buffers.truncated)[:count]
            returns = np.pad(self.returns.get(name, np.zeros(0)), added) + buffers.score[:count]
            if lockstep:
                in_play = buffers.in_play[:count] & (not self._runner.is_finished)
            else:
                in_play = stays | buffers.decides[:count]
                returns[in_play & ~stays] = 0
            for slot in np.flatnonzero(was_in_play & ~(stays & in_play)).tolist():
                self.decisions.pop(Agent(name, slot), None)
            self._in_play[name], self.returns[name] = in_play, returns

    def keep_decisions(self) -> None:
        """Takes those that the runner has just chosen."""
        for name, turn in self._runner.turns.items():
            is_listed = turn.slots < self.count(name)
            for row in np.flatnonzero(self._env.buffers[name].decides[turn.slots] & is_listed).tolist():
                agent = Agent(name, int(turn.slots[row]))
                self.decisions[agent] = Decision(turn.obs, turn.outputs if self.has_model(agent) else {}, row)

    def count(self, behavior: str) -> int:
        return len(self._in_play.get(behavior, ()))

    def in_play(self, behavior: str) -> list[Agent]:
        return [Agent(behavior, slot) for slot in np.flatnonzero(self._in_play.get(behavior, ())).tolist()]

    def exists(self, agent: Agent) -> bool:
        return agent.slot < self.count(agent.behavior)

    def decides(self, agent: Agent) -> bool:
        return self.state(agent) == "acts" and bool(self._env.buffers[agent.behavior].decides[agent.slot])

    def has_model(self, agent: Agent) -> bool:
        is_model = isinstance(self._runner.players.actors.get(agent.behavior), OnnxActor)
        return is_model and bool(self._runner.tracker[agent.behavior].scored[agent.slot])

    def state(self, agent: Agent) -> str:
        """Returns `acts`, `waits` for its turn, or `absent`. A game's agent acts between decisions too."""
        if not (self.exists(agent) and self._in_play[agent.behavior][agent.slot]):
            return "absent"
        return "waits" if self._env.buffers[agent.behavior].waits[agent.slot] else "acts"

    def name(self, agent: Agent) -> str | None:
        """Returns what the page calls an agent, or None if the env has no other."""
        if (count := self.count(agent.behavior)) > 1:
            return f"{agent.behavior} {agent.slot + 1} of {count}"
        return agent.behavior if len(self._in_play) > 1 else None

    def describe(self) -> list[dict[str, object]]:
        """Returns a seat's `agents`: for each behavior, their `count` and the `states` of the first."""
        return [
            {
                "behavior": name,
                "count": len(in_play),
                "states": [self.state(Agent(name, slot)) for slot in range(len(in_play))[:_MOST_LISTED]],
            }
            for name, in_play in self._in_play.items()
        ]
