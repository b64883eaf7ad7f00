"""Sums over episodes, which run across rollouts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.rollout import Steps
from ppo_jax.algo.state import EpisodeState


def sum_names(metric_names: Sequence[str]) -> list[str]:
    return ["episode_return", "episode_length", *(f"env/{name}" for name in sorted(metric_names))]


def summands(reward: jax.Array, metrics: dict[str, jax.Array]) -> jax.Array:
    """What steps `[..., agents]` add to their episodes, `[..., sums, agents]` in the order of `sum_names`."""
    return jnp.stack([reward, jnp.ones_like(reward), *(metrics[name] for name in sorted(metrics))], -2)


def no_episodes(agents: int, metric_names: Sequence[str]) -> EpisodeState:
    sums = len(sum_names(metric_names))
    return EpisodeState(jnp.zeros(agents), jnp.zeros((sums, agents)), jnp.zeros(1 + sums))


def account(
    state: EpisodeState, steps: Steps, gamma: jax.Array, unroll: int = 1
) -> tuple[EpisodeState, jax.Array]:
    """Adds a rollout to the sums. Also returns the discounted return up to each step, `[steps, agents]`."""
    ended = steps.terminated | steps.truncated

    def step(carry: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        (discounted, running, closed), (added, ended) = carry, inputs
        discounted, running = gamma * discounted + added[0], running + added
        closed += jnp.where(ended, running, 0.0)
        return (jnp.where(ended, 0.0, discounted), jnp.where(ended, 0.0, running), closed), discounted

    start = (state.discounted_return, state.running, jnp.zeros_like(state.running))
    inputs = (summands(steps.reward, steps.metrics), ended)
    (discounted, running, closed), returns = jax.lax.scan(step, start, inputs, unroll=unroll)
    totals = jnp.concatenate([ended.sum(dtype=jnp.float32)[None], closed.sum(1)])
    return EpisodeState(discounted, running, state.ended + totals), returns
