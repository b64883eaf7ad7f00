"""Playing against past snapshots.

The first half of a behavior's agents in an env is one side, and the rest the other. Env i always meets
snapshot `i % size`, so that the pool acts in one batch, and no weights are gathered per env.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo import rollout
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.rollout import PolicyStep, Trajectory
from ppo_jax.algo.state import AgentState, Games, OpponentPool
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Weights
from ppo_jax.utils.collectives import Collectives

FIRST_RATING = 1200.0
_K = 16.0  # for one game
_MAX_K = 400.0  # for all games of an iteration; from about 700 on, the rating would overshoot


def expected_score(rating: Any, rival: Any) -> Any:
    return 1 / (1 + 10 ** ((rival - rating) / 400))


def other_side(side: Any, agents: int) -> Any:
    """The rival's agents, `[envs * agents]`, given whether the learner has the second side, `[envs]`."""
    return ((jnp.arange(agents) >= agents // 2) != side[:, None]).ravel()


@dataclass(frozen=True)
class SelfPlay:
    behavior: str
    backend: Backend
    agents: int  # in one env
    size: int  # of the pool
    every: int  # iterations between snapshots
    latest_share: float
    collectives: Collectives

    def init(self, weights: Weights, envs: int) -> OpponentPool:
        no = jnp.zeros(envs, bool)
        pool = jax.tree.map(lambda x: jnp.stack([x] * self.size), weights)
        games = Games(jnp.arange(envs) % 2 > 0, no, no, jnp.zeros(envs))
        return OpponentPool(
            pool, jnp.full(self.size, FIRST_RATING), jnp.full((), FIRST_RATING, jnp.float32), games
        )

    def _slots(self, envs: int) -> jax.Array:
        return (self.collectives.offset(envs) + jnp.arange(envs)) % self.size

    def refreshed(self, opponents: OpponentPool, weights: Weights, iteration: jax.Array) -> OpponentPool:
        """Takes a snapshot if one is due. It replaces the oldest, and fills any slots that never had one."""
        count, slots = iteration // self.every, jnp.arange(self.size)
        replaced = (iteration % self.every == 0) & ((slots == count % self.size) | (slots > count))
        pool, ratings = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where, (0, None, 0))(replaced, new, old),
            (weights, opponents.rating),
            (opponents.pool, opponents.ratings),
        )
        games = opponents.games
        rated = games.rated & ~replaced[self._slots(len(games.rated))]
        return OpponentPool(pool, ratings, opponents.rating, games._replace(rated=rated))

    def draw(self, keys: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
        """The side and the kind of rival for a game that would start at each step, `[steps, envs]`."""
        side, kind = jax.vmap(lambda key: jax.random.uniform(key, (2, steps)), out_axes=2)(keys)
        return side < 0.5, kind < self.latest_share

    def _rivals(self, games: Games) -> jax.Array:
        return other_side(games.side, self.agents) & ~games.latest.repeat(self.agents)

    def act(
        self, opponents: OpponentPool, games: Games, agents: AgentState, noise: Noise, own: PolicyStep
    ) -> PolicyStep:
        """`own`, with a snapshot's decisions for the agents that it plays."""
        envs = len(games.side)
        rounds = -(-envs // self.size)

        def by_slot(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, (rounds * self.size - envs) * self.agents), *[(0, 0)] * (x.ndim - 1)])
            x = x.reshape(rounds, self.size, self.agents, *x.shape[1:]).swapaxes(0, 1)
            return x.reshape(self.size, rounds * self.agents, *x.shape[3:])

        def by_env(x: jax.Array) -> jax.Array:
            x = x.reshape(self.size, rounds, self.agents, *x.shape[2:]).swapaxes(0, 1)
            return x.reshape(rounds * self.size * self.agents, *x.shape[3:])[: envs * self.agents]

        pool = jax.tree.map(lambda x: jnp.roll(x, -self.collectives.offset(envs), 0), opponents.pool)
        theirs = jax.vmap(lambda *inputs: rollout.act(self.backend, *inputs))(
            jax.vmap(self.backend.acting_weights)(pool), *jax.tree.map(by_slot, (agents, noise))
        )
        return rollout.where(self._rivals(games), jax.tree.map(by_env, theirs), own)

    def after(
        self, opponents: OpponentPool, games: Games, step: Trajectory, draws: Any
    ) -> tuple[Games, Trajectory, jax.Array]:
        """The games after a step, and the step without the snapshots' agents.

        Also returns `[2, envs]`: whether a rated game ended, and by how much its result beat the expectation.
        """
        assert step.restarted is not None and step.observation.active is not None
        gain = jnp.where(other_side(games.side, self.agents), -step.reward, step.reward)
        lead, over = games.lead + gain.reshape(-1, self.agents).sum(1), step.restarted[:: self.agents]
        surprise = (1 + jnp.sign(lead)) / 2 - expected_score(
            opponents.rating, opponents.ratings[self._slots(len(lead))]
        )
        results = jnp.where(over & games.rated, jnp.stack([jnp.ones_like(lead), surprise]), 0.0)
        side, latest = draws
        later = rollout.where(
            over, Games(side, latest, ~latest, jnp.zeros_like(lead)), games._replace(lead=lead)
        )
        ours = ~self._rivals(games)
        step = step._replace(
            observation=step.observation._replace(active=step.observation.active & ours),
            reward=jnp.where(ours, step.reward, 0.0),
            terminated=step.terminated & ours,
            truncated=step.truncated & ours,
        )
        return later, step, results

    def rated(self, opponents: OpponentPool, games: Games, results: jax.Array) -> OpponentPool:
        """After a rollout with these results, `[steps, 2, envs]`. A snapshot keeps the rating of its time."""
        count, surprise = self.collectives.psum(results.sum((0, 2)))
        change = jnp.minimum(_K, _MAX_K / jnp.maximum(count, 1)) * surprise
        return opponents._replace(rating=opponents.rating + change, games=games)
