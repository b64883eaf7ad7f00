"""An iteration of PPO: collect, then learn for each behavior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo import episodes, faults, rollout, witness
from ppo_jax.algo.hyper import Hyper, scheduled
from ppo_jax.algo.learner import STAT_NAMES, Learner
from ppo_jax.algo.rollout import Rollout
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.envs.vector import Observation, VectorEnv
from ppo_jax.policy.distributions import Noise

MAX_ITERATIONS_PER_DISPATCH = 512

Report = dict[str, jax.Array]  # by behavior, `[columns]` or `[iterations, columns]`

_INIT, _NOISE, _ENV, _SHUFFLE = range(4)  # separate random streams


def _key(state: TrainState, stream: int, behavior: int = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), 4 * behavior + stream)


@dataclass(frozen=True)
class PPO:
    """The parts of an iteration that do not depend on where the envs run."""

    learners: Mapping[str, Learner]
    metric_names: Mapping[str, Sequence[str]]
    num_envs: int
    rollout_steps: int
    unroll: int = 1

    def columns(self, behavior: str) -> list[str]:
        """What a report holds. Episode figures are means since the last logged iteration."""
        return ["fault", "episodes", *episodes.sum_names(self.metric_names[behavior]), *STAT_NAMES]

    def init(self, key: jax.Array, env_state: Any, seen: Mapping[str, Observation]) -> TrainState:
        state = TrainState({}, {}, {}, {}, env_state, key, jnp.zeros((), jnp.int32))
        for i, (name, learner) in enumerate(self.learners.items()):
            policy, agents = learner.backend.policy, len(jax.tree.leaves(seen[name])[0])
            weights_key, noise_key = jax.random.split(_key(state, _INIT, i))
            noise = policy.draw_noise(noise_key, (agents,)).normal
            state.learners[name] = learner.init(policy.init(weights_key))
            state.agents[name] = AgentState(seen[name], policy.no_memory(agents), noise)
            state.episodes[name] = episodes.no_episodes(agents, self.metric_names[name])
            state.witnesses[name] = witness.empty(seen[name], policy.no_memory(agents))
        return state

    def explore(self, state: TrainState, hyper: Hyper) -> tuple[TrainState, dict[str, Noise]]:
        """Draws the next rollout's exploration noise."""
        agents, noise = {}, {}
        for i, (name, learner) in enumerate(self.learners.items()):
            correlation = hyper.behaviors[name].noise_correlation if learner.ppo.noise_correlation else None
            agents[name], noise[name] = rollout.explore(
                learner.backend, _key(state, _NOISE, i), state.agents[name], self.rollout_steps, correlation
            )
        return state._replace(agents=agents), noise

    def learn(
        self, state: TrainState, rollouts: Mapping[str, Rollout], hyper: Hyper
    ) -> tuple[TrainState, Report]:
        """Updates every behavior from its rollout, which ends the iteration."""
        progress = (state.iteration + hyper.head_start) / (hyper.total_iterations + hyper.head_start)
        logged = (state.iteration + 1) % hyper.log_every == 0
        learners, tallies, witnesses, report = {}, {}, {}, {}
        for i, (name, learner) in enumerate(self.learners.items()):
            own, agents = rollouts[name], state.agents[name]
            c = scheduled(hyper.behaviors[name], learner.ppo, progress, state.learners[name].rate_factor)
            tally, returns = episodes.account(state.episodes[name], own.steps, c.gamma, self.unroll)
            key = _key(state, _SHUFFLE, i)
            learners[name], stats = learner.learn(key, state.learners[name], own, agents, returns, c)
            fault = faults.first_fault(own, agents, stats["grad_norm"], learners[name].weights)
            count, means = tally.ended[0], tally.ended[1:] / tally.ended[0]
            report[name] = jnp.hstack([fault, count, means, *(stats[stat] for stat in STAT_NAMES)])
            tallies[name] = tally._replace(ended=jnp.where(logged, 0.0, tally.ended))
            steps, ended = own.steps, own.steps.terminated | own.steps.truncated
            witnesses[name] = witness.note(
                state.witnesses[name], state.iteration, steps.seen, steps.memory, ended
            )
        state = state._replace(learners=learners, episodes=tallies, witnesses=witnesses)
        return state._replace(iteration=state.iteration + 1), report


@dataclass(frozen=True)
class JaxPPO:
    """PPO with its envs inside the same program."""

    ppo: PPO
    env: VectorEnv

    def init(self, seed: jax.Array, hyper: Hyper) -> TrainState:
        env_key, key = jax.random.split(jax.random.key(seed))
        return self.ppo.init(
            key, *self.env.reset(jax.random.split(env_key, self.ppo.num_envs), hyper.env_params)
        )

    def collect(self, state: TrainState, hyper: Hyper) -> tuple[TrainState, dict[str, Rollout]]:
        ppo = self.ppo
        state, noise = ppo.explore(state, hyper)
        draws = self.env.draw(_key(state, _ENV), ppo.rollout_steps, ppo.num_envs, hyper.env_params)
        backends = {name: learner.backend for name, learner in ppo.learners.items()}
        return rollout.collect(self.env, backends, state, noise, draws, hyper, ppo.unroll)

    def iterate(self, state: TrainState, hyper: Hyper) -> tuple[TrainState, Report]:
        state, rollouts = self.collect(state, hyper)
        return self.ppo.learn(state, rollouts, hyper)

    def advance(self, state: TrainState, hyper: Hyper, count: jax.Array) -> tuple[TrainState, Report]:
        """Runs `count` iterations. The count is traced, so results cannot depend on it."""

        def iteration(i: jax.Array, carry: tuple[TrainState, Report]) -> tuple[TrainState, Report]:
            state, report = self.iterate(carry[0], hyper)
            return state, {name: rows.at[i].set(report[name]) for name, rows in carry[1].items()}

        rows = MAX_ITERATIONS_PER_DISPATCH
        empty = {name: jnp.zeros((rows, len(self.ppo.columns(name)))) for name in self.ppo.learners}
        return jax.lax.fori_loop(0, count, iteration, (state, empty))
