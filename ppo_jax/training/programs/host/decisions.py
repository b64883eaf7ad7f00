"""Collects the rollouts of a game, whose agents decide when it asks them to."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.curriculum import Curriculum
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import TrainState
from ppo_jax.algo.trajectory import EpisodeSums, Rollout
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.policy.normalizer import Moments
from ppo_jax.training.learners import has_group_critic
from ppo_jax.training.programs.base import BehaviorAppeared
from ppo_jax.training.programs.host.actor import Act
from ppo_jax.training.programs.host.collector import Collector
from ppo_jax.training.programs.host.decision_log import DecisionLog
from ppo_jax.training.programs.host.episodes import TrainingEpisodes
from ppo_jax.training.programs.host.group_log import GroupLog
from ppo_jax.training.programs.host.opponents import LEARNER


class DecisionCollector(Collector):
    """Plays until one behavior has a whole rollout of transitions. The others learn from what they have."""

    episodes: TrainingEpisodes

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        ppo, env = self._ppo, self._env
        self._behaviors = env.info.behaviors
        self._logs, shape = {}, (ppo.rollout_steps, ppo.num_envs)
        for name, learner in ppo.learners.items():
            slots = env.max_slots(name)
            groups = GroupLog(self._behaviors[name].group_room, slots) if learner.group_critic else None
            self._logs[name] = DecisionLog(learner.policy, shape, slots, learner.config.gamma, groups)
        # By slot, each agent's last continuous noise; NaN before its first.
        self._last_noise = {
            name: np.full((env.max_slots(name), x.policy.actions.size), np.nan, np.float32)
            for name, x in ppo.learners.items()
            if x.config.noise_correlation
        }
        self._has_begun = False
        no_returns = Moments(*np.zeros(3, np.float32))
        self._rollouts = {name: self._take_rollout(name, no_returns, [], [], 0) for name in self._logs}

    def observations(self) -> dict[str, Observation]:
        """The state holds none of a game's, since each piece of a column is bootstrapped by itself."""
        return {
            name: jax.tree.map(lambda x: x[0], x.trajectory.observation) for name, x in self._rollouts.items()
        }

    def draw(self, state: TrainState, traced: TracedInputs) -> tuple[Any, Any, Any]:
        returns = {name: learner.weights.return_moments for name, learner in state.learners.items()}
        curriculum = state.hook_states.get(Curriculum.name)
        return None, None, (returns, curriculum and curriculum.is_open)

    def collect(self, acts: Mapping[str, Act], drawn: Any, iteration: int) -> None:
        self._random, step = np.random.default_rng([self._config.seed, iteration]), 0
        returns, is_open = drawn[2]
        self.episodes.count_is_open = is_open is None or bool(is_open)
        if not self._has_begun:
            self._has_begun = True
            self.observe(-1)
        while not any(log.is_full() for log in self._logs.values()):
            for name in self._logs:
                self._act(name, self._env.buffers[name], acts[name])
            self._env.step()
            self.observe(step)
            step += 1
        ended = {name: self.episodes.take_ended(name) for name in self._logs}
        self._metrics.end_rollout({name: len(episodes) for name, (episodes, *_) in ended.items()})
        self._rollouts = {name: self._take_rollout(name, returns[name], *ended[name]) for name in self._logs}

    def observe(self, step: int) -> None:
        if self._env.info.behaviors is not self._behaviors:
            self._check_behaviors()
        super().observe(step)
        for name, log in self._logs.items():
            buffers = self._env.buffers[name]
            slots = np.flatnonzero(buffers.decides)
            log.add(buffers, slots[self._players(name, slots) == LEARNER])

    def _check_behaviors(self) -> None:
        """Raises `BehaviorAppeared` if the game has shown something that the program has no place for."""
        for name, roster in self._env.info.behaviors.items():
            if name not in self._behaviors or roster.spec is not self._behaviors[name].spec:
                raise BehaviorAppeared(f"The behavior {name} has appeared")
            if roster is not self._behaviors[name] and has_group_critic(self._env.info, self._config, name):
                raise BehaviorAppeared(f"A larger group of {name} has appeared")
        self._behaviors = self._env.info.behaviors

    def experience(self) -> tuple[dict[str, Rollout], dict[str, np.ndarray]]:
        return self._rollouts, self._opponents.results if self._opponents else {}

    def rollouts(
        self, state: TrainState, traced: TracedInputs, experience: Any
    ) -> tuple[TrainState, dict[str, Rollout]]:
        (state, _), (rollouts, results) = self._ppo.begin_rollout(state), experience
        return self._opponents.rated(state, results) if self._opponents else state, rollouts

    def _take_rollout(
        self, behavior: str, returns: Moments, ended: list[Episode], counted: list[Episode], awaited: int
    ) -> Rollout:
        paid, lengths = sum(x.episode_return for x in ended), sum(x.length for x in ended)
        totals = np.array([len(ended), paid, lengths], np.float32)
        sums = EpisodeSums(totals, self._metrics.measure(behavior, counted), np.float32(awaited))  # type: ignore[arg-type]
        return self._logs[behavior].take_rollout(returns)._replace(episodes=sums)

    def _players(self, behavior: str, slots: np.ndarray) -> np.ndarray:
        if self._opponents and behavior in self._opponents.players:
            return self._opponents.players[behavior][slots]
        return np.full(len(slots), LEARNER)

    def _act(self, behavior: str, buffers: AgentBuffers, act: Act) -> None:
        log, actor, deciding = self._logs[behavior], self._actors[behavior], np.flatnonzero(buffers.decides)
        players = self._players(behavior, deciding)
        for player in set(players.tolist()):
            slots = deciding[players == player]
            inputs = {name: x[slots] for name, x in buffers.shown().items()}
            inputs |= {"memory": log.memory[slots], **self._noise(behavior, slots)}
            outputs = actor.choose(
                self._opponents.snapshot(behavior, player) if self._opponents and player != LEARNER else act,
                inputs,
            )
            log.memory[slots] = outputs["memory"]
            for name, actions in buffers.actions.items():
                actions[slots] = outputs[name]
            if player == LEARNER:
                log.store_actions(slots, outputs)

    def _noise(self, behavior: str, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Draws exploration noise, whose normal part `ppo.noise_correlation` ties to each agent's last."""
        learner = self._ppo.learners[behavior]
        gumbel = -np.log(
            self._random.standard_exponential((len(slots), sum(learner.policy.actions.branches)))
        )
        normal = self._random.standard_normal((len(slots), learner.policy.actions.size))
        if correlation := learner.config.noise_correlation:
            last = self._last_noise[behavior][slots]
            normal = np.where(
                np.isnan(last), normal, correlation * last + np.sqrt(1 - correlation**2) * normal
            )
            self._last_noise[behavior][slots] = normal
        return {"gumbel": gumbel, "normal": normal}
