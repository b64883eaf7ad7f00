"""Computes the action distribution inside a kernel. `policy.distributions` is the definition.

Arrays are `[rows, columns]`, and line up with the head's outputs: the logits, the means, and then padding.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ppo_jax.backends.pallas.mlp import Mlp
from ppo_jax.backends.pallas.ops import iota
from ppo_jax.policy.distributions import HALF_LOG_TWO_PI


def branch_bounds(mlp: Mlp) -> list[tuple[int, int]]:
    """Returns the first column of each discrete branch, and the one after its last."""
    return list(itertools.pairwise(itertools.accumulate(mlp.branches, initial=0)))


def by_branch(mlp: Mlp, reduce: Callable[..., jax.Array], x: jax.Array, identity: float) -> jax.Array:
    """Returns the reduction of `x` over its branch in each logit's column. Later columns get the last's."""
    column, result = iota(x.shape, 1), x
    for start, end in branch_bounds(mlp):
        reduced = reduce(jnp.where((column >= start) & (column < end), x, identity), 1)[:, None]
        result = jnp.where(column >= start, reduced, result) if start else jnp.broadcast_to(reduced, x.shape)
    return result


def log_softmax(mlp: Mlp, logits: jax.Array) -> jax.Array:
    """Returns each choice's log probability within its branch. Other columns mean nothing."""
    is_logit = iota(logits.shape, 1) < mlp.logits
    shifted = jnp.where(is_logit, logits - by_branch(mlp, jnp.max, logits, -math.inf), 0.0)
    return shifted - jnp.log(by_branch(mlp, jnp.sum, jnp.exp(shifted), 0.0))


def is_mean(mlp: Mlp, shape: tuple[int, ...]) -> jax.Array:
    """Returns whether each column belongs to a continuous action."""
    column = iota(shape, 1)
    return (column >= mlp.logits) & (column < mlp.head)


def normal_log_density(z: jax.Array, log_std: jax.Array) -> jax.Array:
    """Returns the log density of an action that lies `z` standard deviations from its mean."""
    return -0.5 * z * z - log_std - HALF_LOG_TWO_PI
