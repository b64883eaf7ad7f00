"""Generalized advantage estimation (GAE)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives


def gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: jax.Array | float,
    gae_lambda: jax.Array | float,
    unroll: int = 1,
    scan: Callable[..., Any] = jax.lax.scan,
    faulted: jax.Array | None = None,
    horizon: int | None = None,
) -> jax.Array:
    """Returns the advantage of each step. All arrays are `[steps, agents]`.

    Termination stops bootstrapping and truncation does not; either cuts the trace.

    Args:
        reward: Earned by step t.
        value: Of the observation that step t acted on.
        next_value: Of the observation that step t led to, before any reset.
        terminated: Step t ended its episode for good.
        truncated: The episode was cut short after step t.
        scan: See `Backend.scan_steps`.
        faulted: Step t is void, and terminated. Its advantage is 0, just as if step t - 1 were truncated.
        horizon: Also cuts the trace after every so many steps of the rollout.
    """
    td_error = td_errors(reward, value, next_value, terminated, gamma)
    td_error = td_error if faulted is None else jnp.where(faulted, 0.0, td_error)
    trace_decay = jnp.where(terminated | truncated, 0.0, gamma * gae_lambda)
    if horizon and horizon < len(reward):
        trace_decay = trace_decay.at[horizon - 1 :: horizon].set(0.0)

    def earlier_step(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return scan(
        earlier_step, jnp.zeros_like(td_error[0]), (td_error, trace_decay), reverse=True, unroll=unroll
    )[1]


def td_errors(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    gamma: jax.Array | float,
) -> jax.Array:
    """Returns each step's one-step advantage. The arguments are as for `gae`."""
    return reward + gamma * jnp.where(terminated, 0.0, next_value) - value


def explained_variance(
    value: jax.Array,
    target: jax.Array,
    counted: jax.Array | None = None,
    collectives: Collectives = SINGLE_DEVICE,
) -> jax.Array:
    """Returns 1 for a critic that predicts its targets exactly, and 0 for one no better than their mean."""
    return 1 - collectives.moments(target - value, counted)[1] / collectives.moments(target, counted)[1]
