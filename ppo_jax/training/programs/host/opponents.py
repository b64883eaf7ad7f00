"""Lets the snapshots of self-play act in a host env. The pools and the ratings are in `algo.self_play`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.self_play.hook import SelfPlay
from ppo_jax.algo.state import TrainState
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.training.programs.host.actor import Act, HostActor
from ppo_jax.utils.console import warn

LEARNER = -1  # in place of a snapshot's place in the pool


class Opponents:
    """Says who plays each agent of the behaviors in self-play.

    In lockstep an env is a match, and gets its sides from the same draws as the hook does when the rollout
    is learned from. A game does not say which agents share a match. So all episodes that begin in one
    rollout have the same opponent, the teams take turns to learn, and the results are counted here.

    Args:
        max_slots: By behavior.

    Attributes:
        players: By behavior and slot, `LEARNER` or the snapshot that plays its present episode.
        snapshot: From a behavior and a place in its pool to that policy step.
        results: The rated episodes of a game in this rollout, as `SelfPlay.with_results` takes them.
    """

    def __init__(
        self,
        hook: SelfPlay,
        actors: Mapping[str, HostActor],
        max_slots: Mapping[str, int],
        lockstep: bool,
        seed: int,
    ) -> None:
        if jax.process_count() > 1:
            raise UsageError("self_play in an env outside JAX trains on one host. Start a single process.")
        self.sides, self._hook, self._actors = hook.sides, hook, actors
        self._lockstep, self._seed = lockstep, seed
        self.players = {name: np.full(max_slots[name], LEARNER) for name in self.sides.behaviors}
        self.results = self._no_results()
        self._is_playing = {name: np.zeros(len(x), bool) for name, x in self.players.items()}
        self._met = {name: x.copy() for name, x in self.players.items()}  # whom each episode is against
        self._teams: set[int] = set()
        self._has_warned = False

    def _no_results(self) -> dict[str, np.ndarray]:
        return {side[0]: np.zeros((2, self._hook.settings.pool_size), np.float32) for side in self.sides}

    def draw(self, state: TrainState, hook_inputs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the snapshots' bundles, and the rest of what `begin_rollout` takes. It is traced."""
        hook, hook_state = self._hook, state.hook_states[self._hook.name]
        pools = hook.pools(hook_state)
        bundles = {name: jax.vmap(self._actors[name].bundle)(x.snapshots) for name, x in pools.items()}
        lanes = {name: hook.lanes(hook_state, name) for name in pools}
        return bundles, (hook.games(hook_state), lanes, hook_inputs[hook.name])

    def begin_rollout(self, drawn: Any, iteration: int) -> None:
        hook, bundles = self._hook, drawn[0]
        games, self._lanes, (self._new_sides, self._new_latest) = jax.device_get(drawn[1])
        self.snapshot = functools.cache(
            lambda name, place: self._actors[name].bind(tuple(x[place] for x in bundles[name]))
        )
        if self._lockstep:
            self._sides, self._latest = games.side.copy(), games.latest.copy()
            return self._seat_matches()
        if len(self._teams) == 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"self_play is set, but all agents of {' and '.join(self.players)} have been on one team, so "
                "no snapshot plays. Give the two sides different team ids."
            )
        random = np.random.default_rng([self._seed, iteration // (hook.swap_every or 1), 1])
        lane, is_latest = int(random.integers(hook.settings.pool_size)), self._new_latest[0, 0]
        self._opponent = {name: LEARNER if is_latest else int(x[lane]) for name, x in self._lanes.items()}
        self._turn, self.results = iteration // (hook.side_change_every or 1), self._no_results()

    def observe(
        self, step: int, buffers: Mapping[str, AgentBuffers], ended: Mapping[str, Sequence[Episode]]
    ) -> None:
        """Gives a player to each agent whose episode begins. `ended` are the learner's episodes."""
        if self._lockstep:
            first = buffers[self.sides.first[0]]
            if step >= 0 and (is_over := first.done[:: first.layout.agents]).any():
                self._sides[is_over] = self._new_sides[step, is_over]
                self._latest[is_over] = self._new_latest[step, is_over]
                self._seat_matches()
            return
        for name in self.players:
            self._teams.update(buffers[name].team[buffers[name].decides].tolist())
        for name in self.players:
            for episode in ended.get(name, ()):
                if (met := self._met[name][episode.env]) != LEARNER:
                    self.results[self.sides.captain(name)][:, met] += 1, (1 + np.sign(episode.lead)) / 2
            self._seat_newcomers(name, buffers[name])

    def _seat_newcomers(self, name: str, buffers: AgentBuffers) -> None:
        is_playing = self._is_playing[name][: len(buffers)]
        is_playing &= ~buffers.done
        if len(new := np.flatnonzero(buffers.decides & ~is_playing)):
            learning = sorted(self._teams)[self._turn % len(self._teams)]
            self.players[name][new] = np.where(buffers.team[new] == learning, LEARNER, self._opponent[name])
            self._met[name][new], is_playing[new] = self._opponent[self.sides.rival(name)], True

    def rated(self, state: TrainState, results: Mapping[str, jax.Array]) -> TrainState:
        """Returns the state with a game's `results` in the ratings. It is traced."""
        pools = self._hook.with_results(state.hook_states[self._hook.name], results)
        return state._replace(hook_states=state.hook_states | {self._hook.name: pools})

    def joined_with(self, name: str, learner: Act) -> Act:
        """Returns the step of all slots in lockstep, in which each gets the outputs of its own player."""

        def act(words: np.ndarray) -> np.ndarray:
            outputs, players = learner(words).copy(), self.players[name]
            for place in set(players.tolist()) - {LEARNER}:
                words_of_snapshot = self._actors[name].output_words_of(players == place)
                np.copyto(outputs, self.snapshot(name, place)(words), where=words_of_snapshot)
            return outputs

        return act

    def _seat_matches(self) -> None:
        for name, lanes in self._lanes.items():
            places = np.resize(lanes, len(self._sides)).repeat(self._hook.agents[name])
            is_snapshot = self._hook.snapshot_agents(name, self._sides, self._latest)
            self.players[name] = np.where(is_snapshot, places, LEARNER)
