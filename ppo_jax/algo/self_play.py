"""Self-play: a behavior plays against snapshots of its own past weights.

The first half of the behavior's agents in an env is one side, and the rest the other. Env i always meets
snapshot `i % pool_size`, so that the pool acts in one batch, and no weights are gathered per env.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.state import AgentState, TrainState, stream_key
from ppo_jax.algo.trajectory import Rollout, Trajectory, where_rows
from ppo_jax.config.schema import Config
from ppo_jax.envs.episode_rules import other_side
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Weights
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED

FIRST_RATING = 1200.0
_K = 16.0  # Elo's K factor, for one game
_MAX_K = 400.0  # for all games of an iteration; from about 700 on, the rating would overshoot


class Games(NamedTuple):
    """The game under way in each env, `[envs]`."""

    side: jax.Array  # bool: the learner plays the second half of the agents
    latest: jax.Array  # bool: the opponent is the current policy, and both sides are trained on
    rated: jax.Array  # bool: one snapshot has played all of it, so its result counts for Elo
    lead: jax.Array  # the rewards of the learner's side so far, less the other side's


class OpponentPool(NamedTuple):
    """The state of self-play."""

    snapshots: Weights  # [pool size, ...]
    ratings: jax.Array  # [pool size], the learner's Elo rating when each snapshot was taken
    rating: jax.Array  # the learner's
    games: Games


def self_play_behavior(config: Config, env: EnvInfo) -> str | None:
    """Returns the behavior that plays against itself, if any."""
    if not config.self_play:
        return None
    agents = env.agents
    name = config.self_play.behavior or (next(iter(agents)) if len(agents) == 1 else "")
    if name not in agents:
        raise UsageError(
            f"self_play.behavior must name the behavior that has both sides. {suggest(name, agents)}"
        )
    if not env.has_teams or (env.lockstep and agents[name] % 2):
        raise UsageError(
            f"self_play needs an even number of agents, half for each side, and {name} has {agents[name]}. "
            "Make both sides agents of one behavior of a pj.MultiAgentEnv, a PettingZoo env or a Unity game."
        )
    return name


@dataclass(frozen=True)
class SelfPlay(IterationHook):
    """Lets snapshots act for one side, keeps their transitions from the learner, and rates it.

    Attributes:
        agents: The behavior's agents in one env.
        snapshot_every: In iterations.
        latest_share: The probability that a game's opponent is the current policy.
    """

    name = "self_play"
    metric_names = ("elo",)

    behavior: str
    learner: Learner
    agents: int
    pool_size: int
    snapshot_every: int
    latest_share: float

    @classmethod
    def from_config(cls, config: Config, env: EnvInfo, learners: Mapping[str, Learner]) -> "SelfPlay":
        """Reads the `self_play` section of a resolved config, and checks it against the env."""
        settings, name = config.self_play, self_play_behavior(config, env)
        assert settings and name and settings.snapshot_every_steps
        assert config.env.num_envs and config.ppo.rollout_steps
        every = -(-settings.snapshot_every_steps // (config.env.num_envs * config.ppo.rollout_steps))
        return cls(
            name,
            learners[name],
            env.agents[name],
            settings.pool_size,
            min(every, 2**31 - 1),
            settings.latest_share,
        )

    def init(self, state: TrainState) -> OpponentPool:
        envs = len(state.agents[self.behavior].memory) // self.agents
        snapshots = jax.tree.map(
            lambda x: jnp.stack([x] * self.pool_size), state.learners[self.behavior].weights
        )
        false = jnp.zeros(envs, bool)
        games = Games(side=jnp.arange(envs) % 2 > 0, latest=false, rated=false, lead=jnp.zeros(envs))
        rating = jnp.full((), FIRST_RATING, jnp.float32)
        return OpponentPool(snapshots, jnp.full(self.pool_size, FIRST_RATING), rating, games)

    def env_axes(self) -> OpponentPool:
        return OpponentPool(snapshots=REPLICATED, ratings=REPLICATED, rating=REPLICATED, games=FIRST_AXIS)

    def begin_rollout(
        self, hook_state: OpponentPool, state: TrainState, steps: int
    ) -> tuple[OpponentPool, Any]:
        """Takes a snapshot if one is due, and draws `side` and `latest` for a new game at each step."""
        keys = self.learner.collectives.keys(stream_key(state, "self_play"), len(hook_state.games.side))
        side, opponent = jax.vmap(lambda key: jax.random.uniform(key, (2, steps)), out_axes=2)(keys)
        pool = self._with_snapshot(hook_state, state.learners[self.behavior].weights, state.iteration)
        return pool, (side < 0.5, opponent < self.latest_share)

    def override_actions(
        self,
        hook_state: OpponentPool,
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        sampled: dict[str, Sampled],
    ) -> dict[str, Sampled]:
        """Replaces the learner's actions with a snapshot's, for the agents that a snapshot plays."""
        name, learner, size, envs = self.behavior, self.learner, self.pool_size, len(hook_state.games.side)
        envs_per_slot = -(-envs // size)

        def by_slot(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, (envs_per_slot * size - envs) * self.agents), *[(0, 0)] * (x.ndim - 1)])
            x = x.reshape(envs_per_slot, size, self.agents, *x.shape[1:]).swapaxes(0, 1)
            return x.reshape(size, envs_per_slot * self.agents, *x.shape[3:])

        def by_env(x: jax.Array) -> jax.Array:
            x = x.reshape(size, envs_per_slot, self.agents, *x.shape[2:]).swapaxes(0, 1)
            return x.reshape(envs_per_slot * size * self.agents, *x.shape[3:])[: envs * self.agents]

        def snapshot_step(weights: Weights, agents: AgentState, noise: Noise) -> Sampled:
            acting_weights = learner.backend.acting_weights(weights)
            return learner.backend.act(acting_weights, agents.observation, agents.memory, noise)

        snapshots = jax.tree.map(
            lambda x: jnp.roll(x, -learner.collectives.offset(envs), 0), hook_state.snapshots
        )
        by_snapshots = jax.vmap(snapshot_step)(snapshots, *jax.tree.map(by_slot, (agents[name], noise[name])))
        mixed = where_rows(
            self._snapshot_agents(hook_state.games), jax.tree.map(by_env, by_snapshots), sampled[name]
        )
        return sampled | {name: mixed}

    def after_step(
        self, hook_state: OpponentPool, step: dict[str, Trajectory], step_input: Any
    ) -> tuple[OpponentPool, dict[str, Trajectory], jax.Array]:
        """Ends and starts games, and marks the agents that snapshots play as absent from the step.

        Its output is `[2, envs]`: whether a rated game ended, and its result less the expected one.
        """
        games, played = hook_state.games, step[self.behavior]
        assert played.env_done is not None and played.observation.active is not None
        gain = jnp.where(other_side(games.side, self.agents), -played.reward, played.reward)
        lead, is_over = games.lead + gain.reshape(-1, self.agents).sum(1), played.env_done[:: self.agents]
        expected = expected_score(hook_state.rating, hook_state.ratings[self._slots(len(lead))])
        surprise = (1 + jnp.sign(lead)) / 2 - expected
        is_rated = is_over & games.rated & jnp.isfinite(lead)  # which it is not after a fault
        results = jnp.where(is_rated, jnp.stack([jnp.ones_like(lead), surprise]), 0.0)

        side, latest = step_input
        new_games = Games(side, latest, rated=~latest, lead=jnp.zeros_like(lead))
        pool = hook_state._replace(games=where_rows(is_over, new_games, games._replace(lead=lead)))
        is_learner = ~self._snapshot_agents(games)
        played = played._replace(
            observation=played.observation._replace(active=played.observation.active & is_learner),
            reward=jnp.where(is_learner, played.reward, 0.0),
            terminated=played.terminated & is_learner,
            truncated=played.truncated & is_learner,
        )
        return pool, step | {self.behavior: played}, results

    def end_rollout(self, hook_state: OpponentPool, step_outputs: jax.Array) -> OpponentPool:
        """Updates the learner's Elo rating. A snapshot keeps the rating that it was taken with."""
        rated_games, surprise = self.learner.collectives.psum(step_outputs.sum((0, 2)))
        k_factor = jnp.minimum(_K, _MAX_K / jnp.maximum(rated_games, 1))
        return hook_state._replace(rating=hook_state.rating + k_factor * surprise)

    def end_iteration(
        self,
        hook_state: OpponentPool,
        state: TrainState,
        rollouts: Mapping[str, Rollout],
        traced: TracedInputs,
    ) -> tuple[OpponentPool, dict[str, jax.Array]]:
        return hook_state, {"elo": hook_state.rating}

    def _with_snapshot(self, pool: OpponentPool, weights: Weights, iteration: jax.Array) -> OpponentPool:
        """A new snapshot replaces the oldest, and fills any slots that never had one."""
        count, slots = iteration // self.snapshot_every, jnp.arange(self.pool_size)
        is_due = iteration % self.snapshot_every == 0
        replaced = is_due & ((slots == count % self.pool_size) | (slots > count))
        snapshots, ratings = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where, (0, None, 0))(replaced, new, old),
            (weights, pool.rating),
            (pool.snapshots, pool.ratings),
        )
        rated = pool.games.rated & ~replaced[self._slots(len(pool.games.rated))]
        return OpponentPool(snapshots, ratings, pool.rating, pool.games._replace(rated=rated))

    def _slots(self, envs: int) -> jax.Array:
        """Returns the slot of the pool that each of this device's envs plays against."""
        return (self.learner.collectives.offset(envs) + jnp.arange(envs)) % self.pool_size

    def _snapshot_agents(self, games: Games) -> jax.Array:
        return other_side(games.side, self.agents) & ~games.latest.repeat(self.agents)


def expected_score(rating: Any, opponent_rating: Any) -> Any:
    """Returns the share of the points that Elo expects a player to win."""
    return 1 / (1 + 10 ** ((opponent_rating - rating) / 400))
