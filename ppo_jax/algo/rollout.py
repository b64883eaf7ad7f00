"""Draws a rollout's exploration noise, and collects a rollout from JAX envs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo import turns
from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.hooks import IterationHook, after_step, end_rollout
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import Rollout, TruncationObs, store_transition, where_rows
from ppo_jax.envs.batch import EnvBatch, EnvParams, StepRandomness
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Policy


class StepInputs(NamedTuple):
    """The random numbers of a rollout, `[steps, ...]`, all drawn before its loop."""

    noise: Mapping[str, Noise]  # by behavior
    env: StepRandomness
    hooks: dict[str, Any]  # by hook


class _Carry(NamedTuple):
    """What one step of a rollout hands to the next."""

    env: Any
    agents: dict[str, AgentState]
    hook_states: dict[str, Any]


def sample_noise(
    policy: Policy, keys: jax.Array, agents: AgentState, steps: int, correlation: jax.Array | None
) -> tuple[AgentState, Noise]:
    """Draws the exploration noise of a whole rollout, `[steps, agents, ...]`, from a key for each agent."""
    noise = jax.vmap(lambda key: policy.draw_noise(key, (steps,)), out_axes=1)(keys)
    if correlation is not None:
        noise = noise._replace(normal=correlate(agents.noise, noise.normal, correlation))
    return agents._replace(noise=noise.normal[-1]), noise


def correlate(last: jax.Array, normal: jax.Array, correlation: jax.Array) -> jax.Array:
    """Turns white noise `[steps, agents, size]` into an AR(1) process that continues from `last`.

    Each step's noise stays standard normal.
    """

    def step(previous: jax.Array, white: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = correlation * previous + jnp.sqrt(1 - correlation**2) * white
        return noise, noise

    return jax.lax.scan(step, last, normal)[1] if normal.size else normal


def collect(
    env: EnvBatch,
    learners: Mapping[str, Learner],
    hooks: Sequence[IterationHook],
    state: TrainState,
    inputs: StepInputs,
    params: EnvParams,
    unroll: int,
) -> tuple[TrainState, dict[str, Rollout]]:
    """Steps all envs through a rollout. Returns the state after it, and each behavior's experience.

    The steps are grouped into spans, in each of which an agent is truncated at most once. So the observation
    to bootstrap from is stored once a span, and not at every step.
    """
    steps = len(inputs.env.step_keys)
    span = _span_length(steps, env.truncation_gap)
    backends = {name: learner.backend for name, learner in learners.items()}
    weights = {name: backends[name].acting_weights(state.learners[name].weights) for name in learners}
    acting_hooks = [hook.for_rollout(state.hook_states[hook.name]) for hook in hooks]

    def act(name: str, agents: AgentState, noise: Noise) -> Sampled:
        return backends[name].act(weights[name], agents.observation, agents.memory, noise)

    def env_step(carried: tuple[_Carry, dict[str, TruncationObs]], inputs: StepInputs) -> Any:
        (env_state, agents, hook_states), truncation_obs = carried
        sampled = {
            name: turns.act_for_movers(functools.partial(act, name), agents[name], inputs.noise[name], count)
            for name, count in env.splitter.agents.items()
        }
        for hook in acting_hooks:
            sampled = hook.override_actions(hook_states[hook.name], agents, inputs.noise, sampled)
        for name, (observation, memory, _) in agents.items():
            kept = turns.keeping_memory(observation, memory, sampled[name].memory)
            sampled[name] = sampled[name]._replace(memory=kept)

        actions = {name: learners[name].policy.actions.to_env(x.action) for name, x in sampled.items()}
        env_state, transitions = env.step(inputs.env, env_state, actions, params)

        agents, truncation_obs, step = dict(agents), dict(truncation_obs), {}
        for name, transition in transitions.items():
            agents[name], step[name] = store_transition(agents[name], sampled[name], transition)
            final_obs = TruncationObs(transition.final_obs, sampled[name].memory)
            truncation_obs[name] = where_rows(transition.truncated, final_obs, truncation_obs[name])
        hook_states, step, hook_outputs = after_step(hooks, hook_states, step, inputs.hooks)
        packed = {name: backends[name].pack_step(step[name]) for name in step}
        return (_Carry(env_state, agents, hook_states), truncation_obs), (packed, hook_outputs)

    def env_span(carry: _Carry, inputs: StepInputs) -> Any:
        # The rows of agents that are not truncated in this span keep these values, which nothing reads.
        filler = {name: TruncationObs(x.observation.obs, x.memory) for name, x in carry.agents.items()}
        (carry, truncation_obs), stacked = jax.lax.scan(env_step, (carry, filler), inputs, unroll=unroll)
        return carry, (stacked, truncation_obs)

    by_span = jax.tree.map(lambda x: x.reshape(steps // span, span, *x.shape[1:]), inputs)
    final, (stacked, truncation_obs) = jax.lax.scan(
        env_span, _Carry(state.env, state.agents, state.hook_states), by_span, unroll=max(1, unroll // span)
    )
    packed, hook_outputs = jax.tree.map(lambda x: x.reshape(steps, *x.shape[2:]), stacked)
    rollouts = {
        name: Rollout(backends[name].unpack_steps(packed[name]), truncation_obs[name]) for name in learners
    }
    hook_states = end_rollout(hooks, final.hook_states, hook_outputs)
    return state._replace(env=final.env, agents=final.agents, hook_states=hook_states), rollouts


def _span_length(rollout_steps: int, truncation_gap: int | None) -> int:
    """Returns the longest span of `TruncationObs` that divides the rollout."""
    longest = min(rollout_steps, truncation_gap or rollout_steps)
    return next(length for length in range(longest, 0, -1) if rollout_steps % length == 0)
