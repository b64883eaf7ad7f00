"""This module lets the snapshots of self-play act in host envs, where a rollout is not one compiled call."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.learner import Learner
from ppo_jax.algo.self_play import Games, OpponentPool, SelfPlay
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import PolicyStep
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.host.buffers import Shapes, StepLayouts
from ppo_jax.errors import UsageError
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Weights
from ppo_jax.training.programs.host_actor import HostActor

# Keys that no behavior can have. A game is its `side` and `latest`, `[envs, 2]`.
_SNAPSHOTS, _GAMES, _NEW_GAMES = "/snapshots", "/games", "/new_games"


class SelfPlayActor(HostActor):
    """A SelfPlayActor has `SelfPlay` override the actions of the agents that snapshots play.

    It carries each env's game from step to step, and begins a new one from the same draws as the hook does
    when the rollout is learned from.
    """

    def __init__(
        self,
        hook: SelfPlay,
        learners: Mapping[str, Learner],
        state: TrainState,
        layouts: StepLayouts,
        splitter: BehaviorSplitter,
    ) -> None:
        if jax.process_count() > 1:
            raise UsageError("self_play in a PettingZoo env trains on one host. Start a single process.")
        self._hook = hook
        super().__init__(learners, self.weights_of(state), layouts, splitter, jax.local_devices()[0])

    def weights_of(self, state: TrainState) -> dict[str, Weights]:
        return state.weights() | {_SNAPSHOTS: state.hook_states[SelfPlay.name].snapshots}

    def rollout_inputs(self, pool: OpponentPool, draws: Any) -> dict[str, jax.Array]:
        """Returns the inputs of a rollout's first steps, `[steps, ...]`, from `SelfPlay.begin_rollout`."""
        games = jnp.stack([pool.games.side, pool.games.latest], -1)[None]
        # A step sees that the one before it ended a game. The pool already has the first step's games.
        return {_GAMES: games, _NEW_GAMES: jnp.concatenate([games, jnp.stack(draws, -1)])}

    def _more_memories(self) -> Shapes:
        return {_GAMES: ((self.layouts.num_envs, 2), np.int32)}

    def _more_noise(self) -> Shapes:
        return {_NEW_GAMES: ((self.layouts.num_envs, 2), np.int32)}

    def _acting_weights(self, weights: dict[str, Weights]) -> dict[str, Any]:
        return super()._acting_weights(weights) | {_SNAPSHOTS: weights[_SNAPSHOTS]}

    def _choose(
        self,
        weights: Mapping[str, Any],
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        inputs: Mapping[str, jax.Array],
    ) -> tuple[dict[str, PolicyStep], dict[str, jax.Array]]:
        has_ended = inputs["terminated"] | inputs["truncated"]
        games = jnp.where(has_ended[:, None], inputs[_NEW_GAMES], inputs[_GAMES])
        unused: Any = None
        pool = OpponentPool(
            weights[_SNAPSHOTS], unused, unused, Games(games[:, 0] > 0, games[:, 1] > 0, unused, unused)
        )
        steps, _ = super()._choose(weights, agents, noise, inputs)
        return self._hook.override_actions(pool, agents, noise, steps), {_GAMES: games}
