"""Sums over episodes, which run across rollouts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.rollout import Steps
from ppo_jax.algo.state import EpisodeState
from ppo_jax.shards import Shards


def sum_names(metric_names: Sequence[str]) -> list[str]:
    return ["episode_return", "episode_length", *(f"env/{name}" for name in sorted(metric_names))]


def summands(steps: Steps) -> jax.Array:
    """What each step adds to its episode, `[steps, sums, agents]` in the order of `sum_names`."""
    reward, metrics, active = steps.reward, steps.metrics, steps.seen.active
    added = jnp.stack([reward, jnp.ones_like(reward), *(metrics[name] for name in sorted(metrics))], 1)
    return added if active is None else jnp.where(active[:, None], added, 0.0)


def no_episodes(agents: int, metric_names: Sequence[str]) -> EpisodeState:
    sums = len(sum_names(metric_names))
    return EpisodeState(jnp.zeros(agents), jnp.zeros((sums, agents)), jnp.zeros(1 + sums))


def account(
    state: EpisodeState,
    steps: Steps,
    gamma: jax.Array,
    shards: Shards,
    unroll: int = 1,
    counted: jax.Array | None = None,
    scan: Callable[..., Any] = jax.lax.scan,
) -> tuple[EpisodeState, jax.Array]:
    """Adds a rollout to the sums. Also returns the discounted return up to each step, `[steps, agents]`.

    Args:
        counted: `[steps, agents]`, whether an episode that ends there enters the totals. By default all do.
        scan: See `Backend.scan_steps`.
    """
    ended = steps.terminated | steps.truncated
    counted = ended if counted is None else ended & counted

    def step(carry: Any, inputs: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        (discounted, running, closed), (reward, added, ended, counted) = carry, inputs
        discounted, running = gamma * discounted + reward, running + added
        closed += jnp.where(counted, running, 0.0)
        return (jnp.where(ended, 0.0, discounted), jnp.where(ended, 0.0, running), closed), discounted

    start = (state.discounted_return, state.running, jnp.zeros_like(state.running))
    added = summands(steps)
    inputs = (added[:, 0], added, ended, counted)
    (discounted, running, closed), returns = scan(step, start, inputs, unroll=unroll)
    totals = jnp.concatenate([counted.sum(dtype=jnp.float32)[None], closed.sum(1)])
    return EpisodeState(discounted, running, state.ended + shards.total(totals)), returns
