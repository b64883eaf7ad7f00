"""An iteration of PPO: collect, then learn for each behavior.

`init` makes the whole state. All else sees one device's share of the envs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo import metrics, obs_samples, rollout
from ppo_jax.algo.curriculum import Curriculum
from ppo_jax.algo.hyperparams import TracedInputs, scheduled
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.rollout import Rollout
from ppo_jax.algo.self_play import SelfPlay
from ppo_jax.algo.state import AgentState, LearnerState, TrainState
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.policy.distributions import Noise
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

MAX_ITERATIONS_PER_DISPATCH = 512

Metrics = dict[str, jax.Array]  # by behavior, and under `RUN_METRICS`; `[columns]` or `[iterations, columns]`
RUN_METRICS = ""  # the key of what belongs to no behavior

_STREAMS = _INIT, _NOISE, _ENV, _SHUFFLE, _GAMES = range(5)  # of random numbers


def _key(state: TrainState, stream: int, behavior: int = 0) -> jax.Array:
    return jax.random.fold_in(
        jax.random.fold_in(state.key, state.iteration), len(_STREAMS) * behavior + stream
    )


@dataclass(frozen=True)
class PPO:
    """The parts of an iteration that do not depend on where the envs run."""

    learners: Mapping[str, Learner]
    metric_names: Mapping[str, Sequence[str]]
    num_envs: int  # on all devices
    rollout_steps: int
    unroll: int = 1
    collectives: Collectives = SINGLE_DEVICE
    curriculum: Curriculum | None = None
    self_play: SelfPlay | None = None

    def columns(self) -> dict[str, list[str]]:
        """What a report holds. Episode figures are means since the last logged iteration."""
        tables = {
            name: ["fault", "episodes", *metrics.sum_names(self.metric_names[name]), *learner.stat_names]
            for name, learner in self.learners.items()
        }
        whole = ["lesson"] * bool(self.curriculum) + ["elo"] * bool(self.self_play)
        return tables | ({RUN_METRICS: whole} if whole else {})

    def init(
        self, key: jax.Array, env_state: Any, observation: Mapping[str, Observation], traced: TracedInputs
    ) -> TrainState:
        state = TrainState({}, {}, {}, {}, env_state, key, jnp.zeros((), jnp.int32))
        counts = {name: len(jax.tree.leaves(own)[0]) for name, own in observation.items()}
        for i, (name, learner) in enumerate(self.learners.items()):
            policy, agents = learner.backend.policy, counts[name]
            weights_key, noise_key = jax.random.split(_key(state, _INIT, i))
            noise, weights = policy.draw_noise(noise_key, (agents,)).normal, policy.init(weights_key)
            if learner.cloning:
                weights = learner.cloning.primed(weights, traced.demos[name])
            state.learners[name] = learner.init(weights)
            state.agents[name] = AgentState(observation[name], policy.no_memory(agents), noise)
            state.episodes[name] = metrics.no_episodes(agents, self.metric_names[name])
            state.obs_samples[name] = obs_samples.empty(observation[name], policy.no_memory(agents))
        if self.curriculum:
            state = state._replace(lesson=self.curriculum.init(counts))
        if self.self_play:
            weights = state.learners[self.self_play.behavior].weights
            state = state._replace(opponents=self.self_play.init(weights, self.num_envs))
        return state

    def explore(self, state: TrainState, traced: TracedInputs) -> tuple[TrainState, dict[str, Noise]]:
        """Draws the next rollout's exploration noise."""
        agents, noise = {}, {}
        for i, (name, learner) in enumerate(self.learners.items()):
            correlation = traced.behaviors[name].noise_correlation if learner.ppo.noise_correlation else None
            keys = self.collectives.keys(_key(state, _NOISE, i), len(state.agents[name].memory))
            agents[name], noise[name] = rollout.sample_noise(
                learner.backend, keys, state.agents[name], self.rollout_steps, correlation
            )
        return state._replace(agents=agents), noise

    def learn(
        self, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[TrainState, Metrics]:
        """Updates every behavior from its rollout, which ends the iteration."""
        logged = (state.iteration + 1) % traced.log_every == 0
        learners, tallies, samples, report = {}, {}, {}, {}
        for name, learner in self.learners.items():
            own, gamma, scan = rollouts[name], traced.behaviors[name].gamma, learner.backend.scan_steps
            tally, returns = metrics.update_episode_stats(
                state.episodes[name], own.steps, gamma, self.collectives, self.unroll, scan=scan
            )
            learners[name], stats = self._update(name, state, own, returns, traced)
            fault = metrics.first_fault(
                own, state.agents[name], stats["grad_norm"], learners[name].weights, self.collectives
            )
            count, means = tally.ended[0], tally.ended[1:] / tally.ended[0]
            report[name] = jnp.hstack([fault, count, means, *(stats[stat] for stat in learner.stat_names)])
            tallies[name] = tally._replace(ended=jnp.where(logged, 0.0, tally.ended))
            steps, ended = own.steps, own.steps.terminated | own.steps.truncated
            samples[name] = obs_samples.update(
                state.obs_samples[name],
                state.iteration,
                steps.observation,
                steps.memory,
                ended,
                self.collectives,
            )
        lesson, whole = state.lesson, []
        if self.curriculum and lesson:
            whole.append(lesson.index)
            all_steps = {name: own.steps for name, own in rollouts.items()}
            lesson = self.curriculum.after(
                lesson, state.episodes, all_steps, traced.progress(state.iteration + 1)
            )
        if state.opponents:
            whole.append(state.opponents.rating)
        if whole:
            report[RUN_METRICS] = jnp.array(whole, jnp.float32)
        state = state._replace(learners=learners, episodes=tallies, obs_samples=samples, lesson=lesson)
        return state._replace(iteration=state.iteration + 1), report

    def _update(
        self, name: str, state: TrainState, own: Rollout, returns: jax.Array, traced: TracedInputs
    ) -> tuple[LearnerState, dict[str, jax.Array]]:
        """A behavior that is frozen, or has spent its budget, stays as it is."""
        learner, before = self.learners[name], state.learners[name]

        def learn() -> tuple[LearnerState, dict[str, jax.Array]]:
            progress = traced.progress(state.iteration, name)
            hp = scheduled(traced.behaviors[name], learner.ppo, progress, before.rate_factor)
            cloning, key = learner.cloning, _key(state, _SHUFFLE, list(self.learners).index(name))
            dose = (
                cloning.dose(traced.demos[name], traced.guidance[name], state.iteration) if cloning else None
            )
            return learner.learn(key, before, own, state.agents[name], returns, hp, dose)

        def rest() -> tuple[LearnerState, dict[str, jax.Array]]:
            stats = dict.fromkeys(learner.stat_names, jnp.float32(jnp.nan))
            return before, stats | dict.fromkeys(("learning_rate", "grad_norm"), jnp.zeros(()))

        if learner.frozen:
            return rest()
        return (
            jax.lax.cond(state.iteration < traced.budgets[name], learn, rest)
            if name in traced.budgets
            else learn()
        )


@dataclass(frozen=True)
class JaxPPO:
    """PPO with its envs inside the same program."""

    ppo: PPO
    env: VectorEnv

    def init(self, seed: jax.Array, traced: TracedInputs) -> TrainState:
        env_key, key = jax.random.split(jax.random.key(seed))
        params = {**traced.env_params, LESSON: 0} if self.ppo.curriculum else traced.env_params
        return self.ppo.init(
            key, *self.env.reset(jax.random.split(env_key, self.ppo.num_envs), params), traced
        )

    def collect(self, state: TrainState, traced: TracedInputs) -> tuple[TrainState, dict[str, Rollout]]:
        ppo, envs, games = self.ppo, len(state.env.steps), None
        state, noise = ppo.explore(state, traced)
        params = {**traced.env_params, LESSON: state.lesson.index} if state.lesson else traced.env_params
        draws = self.env.draw(ppo.collectives.keys(_key(state, _ENV), envs), ppo.rollout_steps, params)
        if ppo.self_play and state.opponents:
            weights = state.learners[ppo.self_play.behavior].weights
            state = state._replace(
                opponents=ppo.self_play.refreshed(state.opponents, weights, state.iteration)
            )
            games = ppo.self_play.draw(ppo.collectives.keys(_key(state, _GAMES), envs), ppo.rollout_steps)
        backends = {name: learner.backend for name, learner in ppo.learners.items()}
        return rollout.collect(
            self.env, backends, state, (noise, draws, games), params, ppo.self_play, ppo.unroll
        )

    def iterate(self, state: TrainState, traced: TracedInputs) -> tuple[TrainState, Metrics]:
        state, rollouts = self.collect(state, traced)
        return self.ppo.learn(state, rollouts, traced)

    def advance(
        self, state: TrainState, traced: TracedInputs, count: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Runs `count` iterations. The count is traced, so results cannot depend on it."""

        def iteration(i: jax.Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
            state, report = self.iterate(carry[0], traced)
            return state, {name: rows.at[i].set(report[name]) for name, rows in carry[1].items()}

        rows = MAX_ITERATIONS_PER_DISPATCH
        empty = {name: jnp.zeros((rows, len(columns))) for name, columns in self.ppo.columns().items()}
        return jax.lax.fori_loop(0, count, iteration, (state, empty))
