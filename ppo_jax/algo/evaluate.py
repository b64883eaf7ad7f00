"""Scores a policy on whole episodes of a JAX env, inside a compiled program.

Everything else that plays episodes uses `inference.episodes`. Both follow `envs.episode_rules`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.trajectory import where_rows
from ppo_jax.algo.turns import keeping_memory
from ppo_jax.envs import episode_rules
from ppo_jax.envs.batch import EnvBatch, EnvParams, EnvState
from ppo_jax.envs.behaviors import Leaves, Observation, Transition
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.metrics import Reductions, accumulate, reduced
from ppo_jax.policy.distributions import Action, Distribution, Noise
from ppo_jax.policy.policy import Policy, Weights


def step_stats(transition: Transition, num_envs: int, scored: Any = None) -> EpisodeStats:
    """Returns what a step adds to each env's episode, `[envs]`.

    Args:
        scored: If an opponent plays half of the agents, the other half: bool `[agents]`.
    """
    if transition.acted is None:  # each env has one agent
        return EpisodeStats(transition.reward, 1.0, transition.metrics)
    weight = 1.0 if scored is None else 2.0 * scored
    by_agent = EpisodeStats(transition.reward, transition.acted, transition.metrics)
    return jax.tree.map(lambda x: (x * weight).reshape(num_envs, -1).mean(1), by_agent)


class AgentMetrics(NamedTuple):
    """Follows the metrics that are not sums, for each agent of a behavior, `[agents]`.

    Sums are left to `step_stats`.
    """

    totals: dict[str, Any]  # as `accumulate` keeps them
    steps: Any  # in which the agent has acted

    @classmethod
    def empty(cls, reductions: Reductions, zeros: Any) -> "AgentMetrics":
        return cls({name: zeros for name, reduction in reductions.items() if reduction != "sum"}, zeros)

    def after(self, transition: Transition, playing: Any, reductions: Reductions) -> "AgentMetrics":
        """Adds a step of the envs where `playing`."""
        if not self.totals:
            return self
        acted = playing.repeat(len(self.steps) // len(playing))
        acted = acted if transition.acted is None else acted & transition.acted
        totals = {
            name: jnp.where(
                acted,
                accumulate(reductions[name], total, transition.metrics[name], self.steps == 0, jnp),
                total,
            )
            for name, total in self.totals.items()
        }
        return AgentMetrics(totals, self.steps + acted)

    def by_env(self, num_envs: int, scored: Any, reductions: Reductions) -> dict[str, Any]:
        """Returns each metric's mean over the agents that have acted, `[envs]`. See `step_stats`."""
        means = {}
        for name, total in self.totals.items():
            counts = self.steps > 0 if scored is None else (self.steps > 0) & scored
            values = jnp.where(counts, reduced(reductions[name], total, self.steps, jnp), 0.0)
            num_agents = counts.reshape(num_envs, -1).sum(1, dtype=values.dtype)
            means[name] = values.reshape(num_envs, -1).sum(1) / jnp.maximum(num_agents, 1)
        return means


class EvalBatch(NamedTuple):
    """Which episodes are played, and how. It is traced, so one program plays every round."""

    seed: Any  # uint32
    first: Any  # the number of the first episode
    wanted: Any  # how many are wanted from that one on; any beyond the evaluator's envs are not played
    sample: dict[str, Any]  # by behavior, bool
    at_random: dict[str, Any] = {}  # the same, for those that may act at random instead


class EvalState(NamedTuple):
    """Episodes under way, side by side. Its dicts are by behavior."""

    env: EnvState
    observations: dict[str, Observation]
    memories: dict[str, jax.Array]
    totals: dict[str, EpisodeStats]
    agent_metrics: dict[str, AgentMetrics]
    playing: jax.Array  # bool [envs]
    faulted: jax.Array  # bool [envs]: the episode has ended in a fault, and its totals mean nothing
    step: jax.Array


class Evaluator:
    """Plays up to `episodes` episodes side by side, each in an env of its own.

    Args:
        two_sided: A behavior that plays against an opponent, and is scored on its own side.
    """

    def __init__(self, env: EnvBatch, episodes: int, two_sided: str | None = None) -> None:
        self._env, self._episodes, self._two_sided = env, episodes, two_sided

    def play(
        self,
        policies: Mapping[str, Policy],
        batch: EvalBatch,
        weights: Mapping[str, Weights],
        params: EnvParams,
        state: EvalState,
        steps: jax.Array,
        opponent: Weights | None = None,
    ) -> tuple[EvalState, jax.Array]:
        """Plays on from `start`'s state for at most `steps` steps, and says whether any episode is left.

        It is a pure function with keys of its own, so it leaves training as it is.

        Args:
            opponent: It samples its actions. By default it plays at random.
        """
        noise_key = jax.random.split(jax.random.key(batch.seed + jnp.uint32(batch.first)))[1]
        limit = episode_rules.step_limit(self._env.max_episode_steps)

        def step(state: EvalState) -> EvalState:
            actions, memories = {}, {}
            for i, (name, policy) in enumerate(policies.items()):
                observation, before = state.observations[name], state.memories[name]
                inputs = observation.obs, observation.mask, before
                distribution, _, memory = policy.infer(weights[name], *inputs)
                key = jax.random.fold_in(noise_key, state.step * len(policies) + i)
                draw = functools.partial(policy.draw_noise, key, (len(memory),))
                action = _action(distribution, batch.sample[name], draw)
                if name == self._two_sided:
                    other = _opponent_step(policy, opponent, inputs, draw())
                    action, memory = where_rows(self._opponent_agents(batch, name), other, (action, memory))
                elif name in batch.at_random:
                    random, _ = _opponent_step(policy, None, inputs, draw())
                    action = jax.tree.map(functools.partial(jnp.where, batch.at_random[name]), random, action)
                memories[name] = keeping_memory(observation, before, memory)
                actions[name] = policy.actions.to_env(action)
            return self._step_envs(batch, state._replace(memories=memories), actions, params)

        def goes_on(state: EvalState) -> jax.Array:
            return state.playing.any() & (state.step < limit)

        first = state.step
        state = jax.lax.while_loop(lambda state: goes_on(state) & (state.step - first < steps), step, state)
        return state, goes_on(state)

    def start(self, policies: Mapping[str, Policy], batch: EvalBatch, params: EnvParams) -> EvalState:
        """Resets all episodes."""
        splitter, zeros = self._env.splitter, jnp.zeros(self._episodes)
        env_state, observations = self._env.start(self._keys(batch, 0), params)
        return EvalState(
            env=env_state,
            observations=observations,
            memories={
                name: policy.initial_memory(self._episodes * splitter.agents[name])
                for name, policy in policies.items()
            },
            totals={
                name: EpisodeStats(zeros, zeros, dict.fromkeys(metrics, zeros))
                for name, metrics in splitter.metric_names.items()
            },
            agent_metrics={
                name: AgentMetrics.empty(reductions, jnp.zeros(self._episodes * splitter.agents[name]))
                for name, reductions in splitter.metric_names.items()
            },
            playing=jnp.arange(self._episodes) < batch.wanted,
            faulted=jnp.zeros(self._episodes, bool),
            step=jnp.zeros((), jnp.int32),
        )

    def _step_envs(
        self,
        batch: EvalBatch,
        state: EvalState,
        actions: Mapping[str, dict[str, jax.Array]],
        params: EnvParams,
    ) -> EvalState:
        def add(total: jax.Array, gain: jax.Array) -> jax.Array:
            return total + jnp.where(state.playing, gain, 0.0)

        env_state, transitions = self._env.advance(
            self._keys(batch, state.step + 1), state.env, actions, params
        )
        # An env that has ended steps on, and may show anything.
        env_state = env_state._replace(
            misfits=where_rows(state.playing, env_state.misfits, state.env.misfits)
        )
        observations, memories, totals, agent_metrics = {}, {}, {}, {}
        for name, transition in transitions.items():
            observations[name] = transition.next
            memories[name] = jnp.where(
                episode_rules.clears_memory(transition)[:, None], 0.0, state.memories[name]
            )
            scored = ~self._opponent_agents(batch, name) if name == self._two_sided else None
            sums = jax.tree.map(add, state.totals[name], step_stats(transition, self._episodes, scored))
            reductions = self._env.splitter.metric_names[name]
            agent_metrics[name] = state.agent_metrics[name].after(transition, state.playing, reductions)
            others = agent_metrics[name].by_env(self._episodes, scored, reductions)
            totals[name] = sums._replace(metrics=sums.metrics | others)
        faulted = state.faulted | state.playing & (self._env.fault_marks(state.env, transitions) != 0)
        playing = state.playing & ~episode_rules.episode_ended(transition, self._episodes) & ~faulted
        return EvalState(
            env_state, observations, memories, totals, agent_metrics, playing, faulted, state.step + 1
        )

    def _keys(self, batch: EvalBatch, step: jax.Array | int) -> jax.Array:
        episodes = batch.first + jnp.arange(self._episodes)
        return jax.vmap(lambda episode: episode_rules.episode_key(batch.seed, episode, step))(episodes)

    def _opponent_agents(self, batch: EvalBatch, behavior: str) -> jax.Array:
        episodes = batch.first + jnp.arange(self._episodes)
        return episode_rules.opponent_agents(episodes, self._env.splitter.agents[behavior])


def _action(distribution: Distribution, sample: jax.Array, draw: Callable[[], Noise]) -> Action:
    return jax.lax.cond(sample, lambda: distribution.sample(draw()), distribution.mode)


def _opponent_step(
    policy: Policy, weights: Weights | None, inputs: tuple[Leaves, jax.Array | None, jax.Array], noise: Noise
) -> tuple[Action, jax.Array]:
    """Without weights, the allowed choices have equal logits, and continuous parts are standard normal."""
    if weights:
        distribution, _, memory = policy.infer(weights, *inputs)
        return distribution.sample(noise), memory
    (_, mask, memory), layout = inputs, policy.actions
    head = jnp.zeros((len(memory), layout.head_size))
    return Distribution(layout.branches, head, jnp.zeros(layout.size), mask).sample(noise), memory
