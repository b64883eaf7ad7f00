"""This module collects one behavior's experience from a batched env, an exchange at a time."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.envs.batched.base import Arrays, Decisions, Endings, take_rows
from ppo_jax.envs.batched.episodes import EpisodeTracker
from ppo_jax.envs.host.metrics import EpisodeMetrics
from ppo_jax.envs.metrics import Reductions
from ppo_jax.policy.policy import Policy
from ppo_jax.training.programs.batched_actor import BatchedActor
from ppo_jax.training.programs.decision_log import NONE, DecisionLog
from ppo_jax.training.programs.host_actor import ActFunction
from ppo_jax.training.programs.teams import LEARNER, Teams


class RolloutSettings(NamedTuple):
    """RolloutSettings are what a collector needs to know for one rollout."""

    act: ActFunction  # with the present weights
    gamma: float
    noise_correlation: float
    lesson: int
    random: np.random.Generator


class Collector:
    """A Collector answers one behavior's decisions, and records them and their outcomes in a `DecisionLog`.

    Args:
        scored_episodes: How many of the latest episodes `recent_episodes` returns.
        teams: With self-play, who plays each agent. Only the learner's decisions are recorded.
    """

    def __init__(
        self,
        behavior: str,
        policy: Policy,
        actor: BatchedActor,
        log: DecisionLog,
        max_agents: int,
        scored_episodes: int,
        teams: Teams | None = None,
    ) -> None:
        self.log, self.teams, self._behavior, self._actor = log, teams, behavior, actor
        self._tracker = EpisodeTracker(max_agents, policy.memory_size)
        self._choices, self._last_noise = (
            sum(policy.actions.branches),
            np.zeros((max_agents, policy.actions.size)),
        )
        self._has_noise = np.zeros(max_agents, bool)
        self._lessons = np.zeros(max_agents, np.int32)  # in which each slot's episode began
        self._metrics: dict[int, dict[str, float]] = {}  # of this rollout's episodes, by their last record
        self._recent: collections.deque[tuple[float, int, dict[str, float]]]
        self._recent = collections.deque(maxlen=scored_episodes)
        self.settings: RolloutSettings

    def observe(self, endings: Endings | None, decisions: Decisions | None) -> None:
        """Takes this behavior's part of an exchange."""
        if endings:
            self._end(endings)
        if decisions:
            beginning = self._tracker.decide(decisions)
            self._lessons[beginning] = self.settings.lesson
            if self.teams:
                self.teams.assign(decisions, beginning)
                decisions = _rows_of(decisions, self.teams.players[decisions.slots] == LEARNER)
            self.log.decide(decisions, self._tracker.memory, self.settings.gamma)

    def _end(self, endings: Endings) -> None:
        records = self.log.end(endings, self._tracker.memory, self.settings.gamma)
        episodes = self._tracker.end(endings)
        records = records[episodes.rows]
        self.log.add_episodes(records, episodes, self._lessons[episodes.slots] == self.settings.lesson)
        if self.teams:
            self.teams.rate(episodes.slots, endings.reward[episodes.rows])
        metrics = [endings.metrics[row] if endings.metrics else {} for row in episodes.rows]
        for record, *episode in zip(
            records.tolist(), episodes.returns.tolist(), episodes.lengths.tolist(), metrics, strict=True
        ):
            if record != NONE:
                self._metrics[record] = episode[-1]
                self._recent.append(tuple(episode))  # type: ignore[arg-type]

    def act(self, decisions: Decisions) -> Arrays:
        """Returns the actions for the decisions that `observe` was last given."""
        if not self.teams:
            return self._act(decisions, LEARNER)
        players, actions = self.teams.players[decisions.slots], Arrays()
        for player in np.unique(players).tolist():
            for name, chosen in self._act(_rows_of(decisions, players == player), player).items():
                actions.setdefault(name, np.zeros((len(players), *chosen.shape[1:]), chosen.dtype))
                actions[name][players == player] = chosen
        return actions

    def _act(self, decisions: Decisions, player: int) -> Arrays:
        slots, memory = decisions.slots, self._tracker.memory
        act = self.teams.snapshot(player) if self.teams and player != LEARNER else self.settings.act
        gumbel = -np.log(self.settings.random.standard_exponential((len(slots), self._choices)))
        choices = self._actor.choose(act, decisions, memory[slots], gumbel, self._normal_noise(slots))
        memory[slots] = choices.memory
        if player == LEARNER:
            self.log.store_actions(slots, choices.action, choices.log_prob)
        return choices.env_action

    def _normal_noise(self, slots: np.ndarray) -> np.ndarray:
        """Draws standard normal noise, which `ppo.noise_correlation` ties to each agent's last."""
        noise = self.settings.random.standard_normal((len(slots), self._last_noise.shape[1]))
        if self.settings.noise_correlation:
            correlation = self.settings.noise_correlation * self._has_noise[slots, None]
            noise = self._last_noise[slots] = (
                correlation * self._last_noise[slots] + np.sqrt(1 - correlation**2) * noise
            )
            self._has_noise[slots] = True
        return noise

    def take_rollout(self) -> tuple[Rollout, Sequence[tuple[int, EpisodeMetrics]]]:
        """Returns the rollout, and its ended episodes, each with its last step's place in it."""
        rollout, records = self.log.take_rollout()
        assert rollout.trajectory.episodes
        steps, columns = np.nonzero(rollout.trajectory.episodes.lengths)
        places = zip(steps.tolist(), columns.tolist(), records[steps, columns].tolist(), strict=True)
        ended = [(t, EpisodeMetrics(column, self._behavior, 0, self._metrics[x])) for t, column, x in places]
        self._metrics = {}
        return rollout, ended

    def recent_episodes(self, declared: Reductions) -> EpisodeStats:
        """Returns the figures of the latest episodes of training."""
        return EpisodeStats.from_episodes(self._recent, declared)


def _rows_of(decisions: Decisions, rows: np.ndarray) -> Decisions:
    mask = None if decisions.mask is None else decisions.mask[rows]
    return Decisions(decisions.slots[rows], take_rows(decisions.obs, rows), mask, decisions.reward[rows])
