"""Lets snapshots of the past play one side of each game, keeps their steps from the learner, and rates it."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from ppo_jax.algo import turns
from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.self_play.pool import Games, OpponentPool
from ppo_jax.algo.self_play.sides import Sides
from ppo_jax.algo.state import AgentState, TrainState, stream_key
from ppo_jax.algo.trajectory import Rollout, Trajectory, where_rows
from ppo_jax.config.schema import Config, SelfPlayConfig
from ppo_jax.envs.info import EnvInfo
from ppo_jax.policy.distributions import Noise
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, Collectives

_GAMES_IN_A_DRAW = 8  # of each env. A new draw changes the opponent of the game that is under way.

Pools = dict[str, OpponentPool]  # by behavior. All have the same `games`.
HookState = Pools | OpponentPool  # the second for a behavior that plays against itself


@dataclass(frozen=True)
class SelfPlay(IterationHook):
    """Self-play, for one behavior or between several.

    Attributes:
        agents: Each behavior's in one env.
        snapshot_every, swap_every, side_change_every: The settings in steps, as iterations.
        in_lanes: During a rollout, each behavior's acting weights for this device's lanes.
    """

    name = "self_play"

    sides: Sides
    learners: Mapping[str, Learner]
    agents: Mapping[str, int]
    settings: SelfPlayConfig
    snapshot_every: int
    swap_every: int | None
    side_change_every: int | None
    in_lanes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_config(
        cls, config: Config, env: EnvInfo, sides: Sides, learners: Mapping[str, Learner]
    ) -> "SelfPlay":
        """Reads the `self_play` section of a resolved config."""
        settings, batch = config.self_play, (config.env.num_envs or 0) * (config.ppo.rollout_steps or 0)
        assert settings

        def iterations(steps: int | None) -> int | None:
            return steps and min(-(-steps // batch), 2**31 - 1)

        return cls(
            sides,
            {name: learners[name] for name in sides.behaviors},
            env.agents,
            settings,
            iterations(settings.snapshot_every_steps) or 1,
            iterations(settings.swap_every_steps) or (None if env.lockstep else 1),
            iterations(settings.side_change_steps),
        )

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("elo",) if self.sides.two_sided else tuple(f"{name}/elo" for name in self.learners)

    @property
    def _collectives(self) -> Collectives:
        return self.learners[self.sides.first[0]].collectives

    def pools(self, hook_state: HookState) -> Pools:
        return cast(Pools, {self.sides.two_sided: hook_state} if self.sides.two_sided else hook_state)

    def _as_state(self, pools: Pools, games: Games | None = None) -> HookState:
        pools = {name: pool._replace(games=games) if games else pool for name, pool in pools.items()}
        return pools[self.sides.two_sided] if self.sides.two_sided else pools

    def games(self, hook_state: HookState) -> Games:
        return self.pools(hook_state)[self.sides.first[0]].games

    def lanes(self, hook_state: HookState, behavior: str) -> jax.Array:
        """Returns the snapshot in each lane. Those of one side's behaviors are from the same time."""
        return self.pools(hook_state)[self.sides.captain(behavior)].lanes

    def init(self, state: TrainState) -> HookState:
        name, settings = self.sides.first[0], self.settings
        envs = len(state.agents[name].memory) // self.agents[name]
        false = jnp.zeros(envs, bool)
        side = false if self.side_change_every else jnp.arange(envs) % 2 > 0
        games = Games(side, latest=false, rated=false, lead=jnp.zeros(envs))
        options = settings.pool_size, settings.first_rating, games, self._draws
        return self._as_state(
            {x: OpponentPool.start(state.learners[x].weights, *options) for x in self.learners}
        )

    @property
    def _draws(self) -> bool:
        return bool(self.settings.priority or self.settings.swap_every_steps)

    def env_axes(self) -> HookState:
        axes: Any = OpponentPool(REPLICATED, REPLICATED, REPLICATED, games=FIRST_AXIS, draw=REPLICATED)
        return self._as_state(dict.fromkeys(self.learners, axes))

    def begin_rollout(self, hook_state: HookState, state: TrainState, steps: int) -> tuple[HookState, Any]:
        """Renews the pools where that is due, and draws `side` and `latest` for a new game at each step."""
        games, pools = self.games(hook_state), {}
        rated = games.rated
        for name, old in self.pools(hook_state).items():
            pools[name], has_changed = self._renewed(name, old, state)
            if name == self.sides.captain(name):
                rated &= ~(has_changed[self._lane_of_envs(games)] & self._meets(name, games))
        keys = self._collectives.keys(stream_key(state, "self_play"), len(games.side))
        side, opponent = jax.vmap(lambda key: jax.random.uniform(key, (2, steps)), out_axes=2)(keys)
        side, latest = side < 0.5, opponent < self.settings.latest_share
        if self.side_change_every:
            side = jnp.full_like(side, state.iteration // self.side_change_every % 2)
        return self._as_state(pools, games._replace(rated=rated)), (side, latest)

    def _renewed(self, name: str, old: OpponentPool, state: TrainState) -> tuple[OpponentPool, jax.Array]:
        """Returns a pool with any snapshot and draw that are due, and which lanes have another player now."""
        size, iteration = self.settings.pool_size, state.iteration
        count, places = iteration // self.snapshot_every, jnp.arange(size)
        is_new = iteration % self.snapshot_every == 0
        # A new snapshot replaces the oldest, and fills any places that never had one.
        replaced = is_new & ((places == count % size) | (places > count))
        pool = old.with_snapshot(state.learners[name].weights, replaced)
        if pool.draw:
            envs = len(old.games.side) * self._collectives.count
            share_of_games = (1 - self.settings.latest_share) / (1 if self.sides.two_sided else 2)
            is_due = is_new | (pool.draw.games_since >= _GAMES_IN_A_DRAW * envs * share_of_games)
            if self.swap_every:
                is_due = iteration % self.swap_every == 0
            key = stream_key(state, "opponents", self.sides.behaviors.index(name))
            pool = pool.drawn_again(key, self.settings.priority, is_due)
        return pool, (pool.lanes != old.lanes) | replaced[pool.lanes]

    def for_rollout(self, hook_state: HookState) -> "SelfPlay":
        offset, in_lanes = self._collectives.offset(len(self.games(hook_state).side)), {}
        for name, pool in self.pools(hook_state).items():
            lanes = jnp.roll(self.lanes(hook_state, name), -offset)
            snapshots = jax.tree.map(operator.itemgetter(lanes), pool.snapshots)
            in_lanes[name] = jax.vmap(self.learners[name].backend.acting_weights)(snapshots)
        return replace(self, in_lanes=in_lanes)

    def override_actions(
        self,
        hook_state: HookState,
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        sampled: dict[str, Sampled],
    ) -> dict[str, Sampled]:
        """Replaces the learner's actions with a snapshot's, for the agents that a snapshot plays."""
        games, sampled = self.games(hook_state), dict(sampled)
        for name in self.learners:
            act = functools.partial(self._act_in_lanes, hook_state, name)
            by_snapshots = turns.act_for_movers(act, agents[name], noise[name], self.agents[name])
            is_snapshot = self.snapshot_agents(name, games.side, games.latest)
            sampled[name] = where_rows(is_snapshot, by_snapshots, sampled[name])
        return sampled

    def _act_in_lanes(self, hook_state: HookState, name: str, agents: AgentState, noise: Noise) -> Sampled:
        size, envs = self.settings.pool_size, len(self.games(hook_state).side)
        count, envs_per_lane = len(agents.memory) // envs, -(-envs // size)

        def by_lane(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, (envs_per_lane * size - envs) * count), *[(0, 0)] * (x.ndim - 1)])
            x = x.reshape(envs_per_lane, size, count, *x.shape[1:]).swapaxes(0, 1)
            return x.reshape(size, envs_per_lane * count, *x.shape[3:])

        def by_env(x: jax.Array) -> jax.Array:
            x = x.reshape(size, envs_per_lane, count, *x.shape[2:]).swapaxes(0, 1)
            return x.reshape(envs_per_lane * size * count, *x.shape[3:])[: envs * count]

        inputs = jax.tree.map(by_lane, (agents.observation, agents.memory, noise))
        return jax.tree.map(by_env, jax.vmap(self.learners[name].backend.act)(self.in_lanes[name], *inputs))

    def after_step(
        self, hook_state: HookState, step: dict[str, Trajectory], step_input: Any
    ) -> tuple[HookState, dict[str, Trajectory], jax.Array]:
        """Ends and starts games, and marks the agents that snapshots play as absent from the step.

        Its output is `[3, envs]`: whether a rated game ended, the learner's points in it, and its side.
        """
        games, step = self.games(hook_state), dict(step)
        lead = games.lead
        for name in self.learners:
            played, count = step[name], self.agents[name]
            gain = jnp.where(self.sides.opponents(name, games.side, count), -played.reward, played.reward)
            lead += gain.reshape(-1, count).sum(1)
            step[name] = _only(played, ~self.snapshot_agents(name, games.side, games.latest))
        assert played.env_done is not None
        is_over = played.env_done[::count]
        is_rated = is_over & games.rated & jnp.isfinite(lead)  # which it is not after a fault
        results = jnp.where(is_rated, jnp.stack([is_rated, (1 + jnp.sign(lead)) / 2, games.side]), 0.0)

        side, latest = step_input
        new_games = Games(side, latest, rated=~latest, lead=jnp.zeros_like(lead))
        games = where_rows(is_over, new_games, games._replace(lead=lead))
        return self._as_state(self.pools(hook_state), games), step, results

    def end_rollout(self, hook_state: HookState, step_outputs: jax.Array) -> HookState:
        games, results = self.games(hook_state), {}
        for name in dict.fromkeys(side[0] for side in self.sides):
            is_own = bool(self.sides.two_sided) | (step_outputs[:, 2:] == (name in self.sides.second))
            met = self.lanes(hook_state, self.sides.rival(name))[self._lane_of_envs(games)]
            by_env = (step_outputs[:, :2] * is_own).sum(0)
            results[name] = (by_env[..., None] * jax.nn.one_hot(met, self.settings.pool_size)).sum(1)
        return self.with_results(hook_state, self._collectives.psum(results))

    def with_results(self, hook_state: HookState, results: Mapping[str, jax.Array]) -> HookState:
        """Updates the ratings. `results` are by each side's captain, as `OpponentPool.rated` takes them."""
        pools, updated = self.pools(hook_state), {}
        for name, pool in pools.items():
            own, rival = self.sides.captain(name), self.sides.rival(name)
            updated[name] = pool.rated(results[own], pools[rival].ratings).after_meeting(results[rival])
        return self._as_state(updated)

    def end_iteration(
        self, hook_state: HookState, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[HookState, dict[str, jax.Array]]:
        ratings = (self.pools(hook_state)[name].rating for name in self.learners)
        return hook_state, dict(zip(self.metric_names, ratings, strict=True))

    def snapshot_agents(self, behavior: str, side: Any, latest: Any) -> Any:
        """Returns which of a behavior's agents a snapshot plays, given those arrays of `Games`."""
        count = self.agents[behavior]
        return self.sides.opponents(behavior, side, count) & ~latest.repeat(count)

    def _meets(self, behavior: str, games: Games) -> jax.Array:
        """Returns in which envs the learner has agents of this behavior against it."""
        return self.sides.opponents(behavior, games.side, 2).reshape(-1, 2).any(1)

    def _lane_of_envs(self, games: Games) -> jax.Array:
        envs = len(games.side)
        return (self._collectives.offset(envs) + jnp.arange(envs)) % self.settings.pool_size


def _only(step: Trajectory, is_learner: jax.Array) -> Trajectory:
    """Returns a step from which all other agents are absent, and in no group."""
    observation = step.observation
    group = None if observation.group is None else jnp.where(is_learner, observation.group, 0)
    return step._replace(
        observation=observation._replace(active=step.active & is_learner, group=group),
        reward=jnp.where(is_learner | ~jnp.isfinite(step.reward), step.reward, 0.0),  # which marks a fault
        terminated=step.terminated & is_learner,
        truncated=step.truncated & is_learner,
    )
