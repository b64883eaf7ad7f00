"""This module holds PPO's loss. `aux_losses.py` adds others to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.hyperparams import Hyperparams


class LossStats(NamedTuple):
    """LossStats are means over a minibatch."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


def clip_value_error(error: jax.Array, advantage: jax.Array, limit: jax.Array) -> jax.Array:
    """Returns the critic's error, or that of its value clipped to the rollout's, whichever is larger.

    So a value that has moved towards its target by more than `limit` gets no gradient. Arrays are `[rows]`.

    Args:
        error: The critic's value, less its target.
        advantage: The target, less the value in the rollout. It is not normalized.
    """
    moved = error + advantage
    clipped = error - (moved - jnp.clip(moved, -limit, limit))
    return jnp.where(jnp.abs(clipped) > jnp.abs(error), clipped, error)


def ppo_loss(
    log_ratio: jax.Array,
    advantage: jax.Array,
    entropy: jax.Array,
    value_error: jax.Array,
    hp: Hyperparams,
    weight: jax.Array | None = None,
) -> tuple[jax.Array, LossStats]:
    """Combines the clipped objective, the critic's squared error and the entropy bonus.

    All arrays are `[rows]`.

    Args:
        log_ratio: An action's log probability now, less that when it was taken.
        value_error: The critic's value, less its target.
        weight: 0 for an absent agent, and 1 on average.
    """

    def mean(x: jax.Array) -> jax.Array:
        return (x if weight is None else weight * x).mean(dtype=jnp.float32)

    log_ratio = log_ratio if weight is None else jnp.where(weight > 0, log_ratio, 0.0)
    ratio = jnp.exp(log_ratio)
    surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - hp.clip, 1 + hp.clip) * advantage)
    stats = LossStats(
        policy_loss=-mean(surrogate),
        value_loss=mean(jnp.square(value_error)),
        entropy=mean(entropy),
        approx_kl=mean(ratio - 1 - log_ratio),  # unbiased, and never negative
        clip_fraction=mean(jnp.abs(ratio - 1) > hp.clip),
    )
    return stats.policy_loss + hp.value_coef * stats.value_loss - hp.entropy_coef * stats.entropy, stats
