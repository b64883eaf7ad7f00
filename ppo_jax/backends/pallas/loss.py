"""Computes PPO's loss and its gradient inside a kernel. `algo.losses` is the definition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.backends.pallas import distribution
from ppo_jax.backends.pallas.mlp import Mlp
from ppo_jax.backends.pallas.ops import iota
from ppo_jax.policy.distributions import HALF_LOG_TWO_PI, MASKED_LOGIT

_CHOSEN, _MASKED = 1.0, 2.0  # added together under each logit in `taken`


class ActorLoss(NamedTuple):
    """The actor's loss row by row: no mean has been taken."""

    grad: jax.Array  # [rows, columns], in the logits and means; 0 in other columns
    log_std_grad: jax.Array  # [rows, columns], in the columns of the means
    stats: LossStats  # each [rows]; `value_loss` is 0


def line_up_actions(mlp: Mlp, rows: TrainBatch) -> jax.Array:
    """Returns `[rows, head]`: flags under each logit, and the continuous action under its mean."""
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
    hp: Hyperparams,
) -> ActorLoss:
    """Returns the clipped objective and the entropy bonus.

    Args:
        head, taken: `[rows, columns]`; `taken` is from `line_up_actions`.
        log_std: `[1, columns]`.
        old_log_prob, advantage: `[rows]`. The advantage is normalized.
    """
    zeros = jnp.zeros(head.shape, jnp.float32)
    # Each column's term in the action's log probability and in the entropy, and the gradients of those sums.
    log_prob = entropy = log_prob_grad = entropy_grad = zeros
    if mlp.branches:
        discrete = iota(head.shape, 1) < mlp.logits
        chosen = discrete & ((taken == _CHOSEN) | (taken == _CHOSEN + _MASKED))
        log_p = distribution.log_softmax(mlp, jnp.where(taken >= _MASKED, MASKED_LOGIT, head))
        p = jnp.exp(log_p)
        log_prob, entropy = jnp.where(chosen, log_p, 0.0), jnp.where(discrete, -p * log_p, 0.0)
        free = discrete & (taken < _MASKED)
        log_prob_grad = jnp.where(free, jnp.where(chosen, 1 - p, -p), 0.0)
        entropy_grad = jnp.where(free, entropy - p * distribution.by_branch(mlp, jnp.sum, entropy, 0.0), 0.0)
    if mlp.continuous:
        continuous, precision = distribution.is_mean(mlp, head.shape), jnp.exp(-log_std)
        z = (taken - head) * precision
        log_prob = jnp.where(continuous, distribution.normal_log_density(z, log_std), log_prob)
        entropy = jnp.where(continuous, zeros + log_std + (0.5 + HALF_LOG_TWO_PI), entropy)
        log_prob_grad = jnp.where(continuous, z * precision, log_prob_grad)

    log_ratio = log_prob.sum(1) - old_log_prob
    ratio = jnp.exp(log_ratio)
    plain, clipped = ratio * advantage, jnp.minimum(jnp.maximum(ratio, 1 - hp.clip), 1 + hp.clip) * advantage
    dloss_dlogp = jnp.where(clipped < plain, 0.0, -plain)[:, None]
    return ActorLoss(
        dloss_dlogp * log_prob_grad - hp.entropy_coef * entropy_grad,
        jnp.where(continuous, dloss_dlogp * (z * z - 1) - hp.entropy_coef, 0.0) if mlp.continuous else zeros,
        LossStats(
            policy_loss=-jnp.where(clipped < plain, clipped, plain),
            value_loss=jnp.zeros_like(ratio),
            entropy=entropy.sum(1),
            approx_kl=ratio - 1 - log_ratio,
            clip_fraction=jnp.where(jnp.abs(ratio - 1) > hp.clip, 1.0, 0.0),
        ),
    )
