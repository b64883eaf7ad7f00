"""This module holds self-play in a game that says which team each agent is on.

The pool of snapshots and the rating are those of `algo.self_play`. A game does not say which agents share a
match, so sides are not drawn for each match: all that begin in one rollout have the same learning team and
the same opponent.
"""

import functools
from collections.abc import Callable

import numpy as np

from ppo_jax.algo.self_play import expected_score
from ppo_jax.envs.batched.base import Decisions
from ppo_jax.training.programs.host_actor import ActFunction

LEARNER = -1  # in place of a snapshot's slot in the pool


class Teams:
    """Teams say who plays each agent of the behavior that plays against itself.

    Attributes:
        players: By slot of an agent, `LEARNER` or the snapshot that plays its present episode.
        seen: The teams that have appeared.
        snapshot: From a slot of the pool to its policy step.
    """

    snapshot: Callable[[int], ActFunction]

    def __init__(self, max_agents: int, latest_share: float) -> None:
        self.players, self.seen, self._latest_share = np.full(max_agents, LEARNER), set[int](), latest_share
        self._opponents = np.full(max_agents, LEARNER)  # whom each slot's episode is played against
        self._iteration, self._opponent = 0, LEARNER
        self._expected, self._results = np.zeros(0), np.zeros(2, np.float32)

    def begin_rollout(
        self,
        iteration: int,
        rating: float,
        ratings: np.ndarray,
        bind_snapshot: Callable[[int], ActFunction],
        random: np.random.Generator,
    ) -> None:
        """Draws the opponent of the episodes that begin in this rollout. The teams take turns to learn."""
        self._iteration, self.snapshot = iteration, functools.cache(bind_snapshot)
        self._opponent = (
            LEARNER if random.random() < self._latest_share else int(random.integers(len(ratings)))
        )
        self._expected, self._results = expected_score(rating, ratings), np.zeros(2, np.float32)

    def assign(self, decisions: Decisions, beginning: np.ndarray) -> None:
        """Gives a player to the agents in the slots `beginning`, which are among those of `decisions`."""
        assert decisions.team is not None
        teams = decisions.team[np.isin(decisions.slots, beginning)]
        self.seen.update(teams.tolist())
        if len(beginning):
            learning = sorted(self.seen)[self._iteration % len(self.seen)]
            self.players[beginning] = np.where(teams == learning, LEARNER, self._opponent)
            self._opponents[beginning] = self._opponent

    def rate(self, slots: np.ndarray, last_rewards: np.ndarray) -> None:
        """Counts the learner's episodes against snapshots. The sign of the last reward says who won."""
        is_rated = (self.players[slots] == LEARNER) & (self._opponents[slots] != LEARNER)
        surprise = (1 + np.sign(last_rewards[is_rated])) / 2 - self._expected[
            self._opponents[slots[is_rated]]
        ]
        self._results += len(surprise), surprise.sum()

    def results(self) -> np.ndarray:
        """Returns this rollout's rated games as `SelfPlay.end_rollout` takes them."""
        return self._results.reshape(1, 2, 1)
