"""PPO's loss and its slope inside a kernel. `algo.losses` and `Distribution` are the definition."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Samples
from ppo_jax.backends.mlp import Mlp
from ppo_jax.backends.pallas.layers import iota
from ppo_jax.policy.distributions import MASKED_LOGIT

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_CHOSEN, _MASKED = 1.0, 2.0  # added together under each logit in `taken`


class Scalars(NamedTuple):
    clip: jax.Array
    entropy_coef: jax.Array
    value_coef: jax.Array
    advantage_mean: jax.Array
    advantage_factor: jax.Array


class ActorLoss(NamedTuple):
    """Row by row: no mean has been taken."""

    slope: jax.Array  # [rows, columns], in the logits and means; 0 in other columns
    log_std_slope: jax.Array  # [rows, columns], in the columns of the means
    stats: LossStats  # each [rows]; `value_loss` is 0


def line_up_actions(mlp: Mlp, rows: Samples) -> jax.Array:
    """`[rows, head]`: flags under each logit, and the continuous action under its mean."""
    branch = np.repeat(np.arange(len(mlp.branches)), mlp.branches)
    choice = np.array([i for size in mlp.branches for i in range(size)], np.int32)
    flags = jnp.where(rows.action.discrete[:, branch] == choice, _CHOSEN, 0.0)
    if rows.mask is not None:
        flags += jnp.where(rows.mask, 0.0, _MASKED)
    return jnp.concatenate([flags, rows.action.continuous], 1, dtype=jnp.float32)


def actor_loss(
    mlp: Mlp,
    head: jax.Array,
    log_std: jax.Array,
    taken: jax.Array,
    old_log_prob: jax.Array,
    advantage: jax.Array,
    c: Scalars,
) -> ActorLoss:
    """The clipped objective and the entropy bonus.

    Args:
        head, taken: `[rows, columns]`; `taken` is from `line_up_actions`.
        log_std: `[1, columns]`.
        old_log_prob, advantage: `[rows]`.
    """
    column, zeros = iota(head.shape, 1), jnp.zeros(head.shape, jnp.float32)
    # Each column's term in the action's log probability and in the entropy, and the slopes of those sums.
    log_prob = entropy = log_prob_slope = entropy_slope = zeros
    if mlp.branches:
        discrete, masked = column < mlp.logits, taken >= _MASKED
        chosen = discrete & ((taken == _CHOSEN) | (taken == _CHOSEN + _MASKED))
        logits = jnp.where(masked, MASKED_LOGIT, head)
        shifted = jnp.where(discrete, logits - _by_branch(mlp, jnp.max, logits, -math.inf), 0.0)
        log_p = shifted - jnp.log(_by_branch(mlp, jnp.sum, jnp.exp(shifted), 0.0))
        p = jnp.exp(log_p)
        log_prob, entropy = jnp.where(chosen, log_p, 0.0), jnp.where(discrete, -p * log_p, 0.0)
        free = discrete & (taken < _MASKED)
        log_prob_slope = jnp.where(free, jnp.where(chosen, 1 - p, -p), 0.0)
        entropy_slope = jnp.where(free, entropy - p * _by_branch(mlp, jnp.sum, entropy, 0.0), 0.0)
    if mlp.continuous:
        continuous, precision = (column >= mlp.logits) & (column < mlp.head), jnp.exp(-log_std)
        z = (taken - head) * precision
        log_prob = jnp.where(continuous, -0.5 * z * z - log_std - _HALF_LOG_TWO_PI, log_prob)
        entropy = jnp.where(continuous, zeros + log_std + (0.5 + _HALF_LOG_TWO_PI), entropy)
        log_prob_slope = jnp.where(continuous, z * precision, log_prob_slope)

    log_ratio = log_prob.sum(1) - old_log_prob
    ratio = jnp.exp(log_ratio)
    advantage = (advantage - c.advantage_mean) * c.advantage_factor
    plain, clipped = ratio * advantage, jnp.minimum(jnp.maximum(ratio, 1 - c.clip), 1 + c.clip) * advantage
    pull = jnp.where(clipped < plain, 0.0, -plain)[:, None]  # the loss's slope in the log probability
    return ActorLoss(
        pull * log_prob_slope - c.entropy_coef * entropy_slope,
        jnp.where(continuous, pull * (z * z - 1) - c.entropy_coef, 0.0) if mlp.continuous else zeros,
        LossStats(
            policy_loss=-jnp.where(clipped < plain, clipped, plain),
            value_loss=jnp.zeros_like(ratio),
            entropy=entropy.sum(1),
            approx_kl=ratio - 1 - log_ratio,
            clip_fraction=jnp.where(jnp.abs(ratio - 1) > c.clip, 1.0, 0.0),
        ),
    )


def _by_branch(mlp: Mlp, reduce: Callable[..., jax.Array], x: jax.Array, identity: float) -> jax.Array:
    """Each logit's column gets the reduction of `x` over its branch. Later columns get the last branch's."""
    column, result = iota(x.shape, 1), x
    for start, end in itertools.pairwise(itertools.accumulate(mlp.branches, initial=0)):
        reduced = reduce(jnp.where((column >= start) & (column < end), x, identity), 1)[:, None]
        result = jnp.where(column >= start, reduced, result) if start else jnp.broadcast_to(reduced, x.shape)
    return result
