"""Lets the snapshots of self-play act in a host env. The pool and the rating are in `algo.self_play`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.self_play import OpponentPool, SelfPlay, expected_score
from ppo_jax.algo.state import TrainState
from ppo_jax.envs.episode_rules import other_side
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.training.programs.host.actor import Act, HostActor
from ppo_jax.utils.console import warn

LEARNER = -1  # in place of a snapshot's place in the pool


class Opponents:
    """Says who plays each agent of the behavior that plays against itself.

    In lockstep an env is a match, and gets its sides from the same draws as the hook does when the rollout
    is learned from. A game does not say which agents share a match. So all episodes that begin in one
    rollout have the same opponent, the teams take turns to learn, and the results are counted here.

    Attributes:
        players: By slot, `LEARNER` or the snapshot that plays its present episode.
        snapshot: From a place in the pool to its policy step.
        results: The rated episodes of a game in this rollout, as `SelfPlay.end_rollout` takes them.
    """

    def __init__(self, hook: SelfPlay, actor: HostActor, max_slots: int, lockstep: bool, seed: int) -> None:
        if jax.process_count() > 1:
            raise UsageError("self_play in an env outside JAX trains on one host. Start a single process.")
        self.behavior = hook.behavior
        self._hook, self._actor, self._lockstep, self._seed = hook, actor, lockstep, seed
        self.players = np.full(max_slots, LEARNER)
        self.results = np.zeros((1, 2, 1), np.float32)
        self._is_playing = np.zeros(max_slots, bool)
        self._met = np.full(max_slots, LEARNER)  # whom each slot's episode is played against
        self._teams: set[int] = set()
        self._has_warned = False

    def draw(self, state: TrainState, hook_inputs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the snapshots' bundles, and the rest of what `begin_rollout` takes. It is traced."""
        pool: OpponentPool = state.hook_states[self._hook.name]
        bundles = jax.vmap(self._actor.bundle)(pool.snapshots)
        return bundles, (pool.games, pool.rating, pool.ratings, hook_inputs[self._hook.name])

    def begin_rollout(self, drawn: Any, iteration: int) -> None:
        bundles = drawn[0]
        games, rating, ratings, (self._new_sides, self._new_latest) = jax.device_get(drawn[1])
        self.snapshot = functools.cache(lambda place: self._actor.bind(tuple(x[place] for x in bundles)))
        if self._lockstep:
            self._sides, self._latest = games.side.copy(), games.latest.copy()
            return self._seat_matches()
        if len(self._teams) == 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"self_play is set, but all agents of {self.behavior} have been on one team, so no snapshot "
                "plays. Give the two sides different team ids."
            )
        place = int(np.random.default_rng([self._seed, iteration, 1]).integers(len(ratings)))
        self._iteration, self._opponent = iteration, LEARNER if self._new_latest[0, 0] else place
        self._expected, self.results = expected_score(rating, ratings), np.zeros_like(self.results)

    def observe(self, step: int, buffers: AgentBuffers, ended: Sequence[Episode]) -> None:
        """Gives a player to each agent whose episode begins. `ended` are the learner's episodes."""
        if self._lockstep:
            if step >= 0 and (is_over := buffers.done[:: self._hook.agents]).any():
                self._sides[is_over] = self._new_sides[step, is_over]
                self._latest[is_over] = self._new_latest[step, is_over]
                self._seat_matches()
            return
        for episode in ended:
            if (met := self._met[episode.env]) != LEARNER:
                self.results[0, :, 0] += 1, (1 + np.sign(episode.lead)) / 2 - self._expected[met]
        is_playing = self._is_playing[: len(buffers)]
        is_playing &= ~buffers.done
        if len(new := np.flatnonzero(buffers.decides & ~is_playing)):
            self._teams.update(buffers.team[new].tolist())
            learning = sorted(self._teams)[self._iteration % len(self._teams)]
            self.players[new] = np.where(buffers.team[new] == learning, LEARNER, self._opponent)
            self._met[new], is_playing[new] = self._opponent, True

    def rated(self, state: TrainState, results: jax.Array) -> TrainState:
        """Returns the state with a game's `results` in the learner's rating. It is traced."""
        pool = self._hook.end_rollout(state.hook_states[self._hook.name], results)
        return state._replace(hook_states=state.hook_states | {self._hook.name: pool})

    def joined_with(self, learner: Act) -> Act:
        """Returns the step of all slots in lockstep, in which each gets the outputs of its own player."""

        def act(words: np.ndarray) -> np.ndarray:
            outputs = learner(words).copy()
            for place in set(self.players.tolist()) - {LEARNER}:
                words_of_snapshot = self._actor.output_words_of(self.players == place)
                np.copyto(outputs, self.snapshot(place)(words), where=words_of_snapshot)
            return outputs

        return act

    def _seat_matches(self) -> None:
        agents = self._hook.agents
        places = np.arange(len(self._sides)) % self._hook.pool_size
        self.players = np.where(
            other_side(self._sides, agents) & ~self._latest.repeat(agents), places.repeat(agents), LEARNER
        )
