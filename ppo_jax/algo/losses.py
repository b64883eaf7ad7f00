"""PPO's loss, from the networks to a scalar, and its gradient. `aux_losses.py` adds other losses to it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows, gather
from ppo_jax.policy.policy import Params, Policy


class LossStats(NamedTuple):
    """Means over a minibatch."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


GradFn = Callable[[Params, Minibatch], tuple[Params, LossStats]]


def grad_fn(policy: Policy, batch: TrainBatch, hp: Hyperparams) -> GradFn:
    """Returns the gradient of `loss` on a minibatch of the tiled `batch`, as a function."""
    batch = batch._replace(memory=batch.memory[:, :1])  # a sequence needs only its first
    return jax.grad(functools.partial(loss, policy=policy, batch=batch, hp=hp), has_aux=True)


def loss(
    params: Params, minibatch: Minibatch, *, policy: Policy, batch: TrainBatch, hp: Hyperparams
) -> tuple[jax.Array, LossStats]:
    """Returns PPO's loss on the tiles of `batch` that `minibatch` names."""
    sequences = gather(batch, minibatch.tiles)  # [sequence length, sequences, ...]
    rows = jax.tree.map(as_rows, sequences)
    outputs = policy.forward(params, rows.features, sequences.memory[0], sequences.ended)
    distribution = policy.distribution(outputs, rows.mask)

    log_ratio = distribution.log_prob(rows.action) - rows.log_prob
    advantage = (rows.advantage - minibatch.advantage_mean) * minibatch.advantage_factor
    weight = rows.active * minibatch.active_factor
    value_error = outputs.value - rows.target
    if hp.value_clip is not None:
        value_error = clip_value_error(value_error, rows.advantage, hp.value_clip)
    return combine_terms(log_ratio, advantage, distribution.entropy(), value_error, hp, weight)


def combine_terms(
    log_ratio: jax.Array,
    advantage: jax.Array,
    entropy: jax.Array,
    value_error: jax.Array,
    hp: Hyperparams,
    weight: jax.Array,
) -> tuple[jax.Array, LossStats]:
    """Combines the clipped objective, the critic's squared error and the entropy bonus.

    All arrays are `[rows]`.

    Args:
        log_ratio: An action's log probability now, less that when it was taken.
        value_error: The critic's value, less its target.
        weight: 0 for an absent agent, and 1 on average.
    """

    def mean(x: jax.Array) -> jax.Array:
        return (weight * x).mean(dtype=jnp.float32)

    log_ratio = jnp.where(weight > 0, log_ratio, 0.0)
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


def for_the_critic_unless(
    trains_actor: jax.Array, minibatches: Minibatch, hp: Hyperparams
) -> tuple[Minibatch, Hyperparams]:
    """Returns both so that `loss` is the critic's error alone, unless `trains_actor`."""
    minibatches = minibatches._replace(advantage_factor=trains_actor * minibatches.advantage_factor)
    return minibatches, hp._replace(entropy_coef=trains_actor * hp.entropy_coef)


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
