"""Limits what one huge value can do to a normalizer. What is learned from is never changed.

A value is measured against the running moments and against the bulk of its own rollout. So a level that much
of a rollout shares counts in full at once, and a rarer one counts for more each time that it returns.
"""

from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

if TYPE_CHECKING:
    from ppo_jax.policy.normalizer import Moments

Array = TypeVar("Array", jax.Array, np.ndarray)

SPREADS = 30.0  # how far out a value counts in full
_GROUPS, _GROUP_ROWS = 4, 8
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over steps and envs, with no random numbers


def bulk(
    batch: Array, counted: Array | None, collectives: Collectives = SINGLE_DEVICE, xp: ModuleType = jnp
) -> tuple[Array, Array]:
    """Returns about the 15th and the 85th percentile of a batch `[n, ...]`, from a few of its rows.

    Each is the least extreme among the extremes of some groups of rows, which takes no sort. If no row
    that is `counted` is among them, they are infinite.
    """
    rows = (np.arange(1, 1 + _GROUPS * _GROUP_ROWS) * _GOLDEN % 1 * len(batch)).astype(int)
    rows = rows.reshape(_GROUPS, _GROUP_ROWS)
    is_counted = np.ones(rows.shape, bool) if counted is None else counted[rows]
    is_counted = is_counted.reshape(*rows.shape, *[1] * (batch.ndim - 1))
    sample = batch[rows]
    highs = xp.where(is_counted, xp.stack([-sample, sample]), -xp.inf).max(2)
    ends = collectives.pmax(xp.where(is_counted.any(1), highs, xp.inf).min(1))
    return xp.minimum(-ends[0], ends[1]), xp.maximum(-ends[0], ends[1])


def limited(
    moments: "Moments", batch: jax.Array, counted: jax.Array | None, collectives: Collectives
) -> jax.Array:
    """Returns a batch `[n, ...]` with no value more than `SPREADS` beyond its bulk and the running mean."""
    low, high = bulk(batch, counted, collectives)
    mean = jnp.where(moments.count > 0, moments.mean, low)
    candidates = jnp.array([[-low, high], [-mean, mean]])  # for the lower end, negated, and the upper one
    ends = candidates.max(0)
    spread = jnp.maximum(jnp.sqrt(moments.var), ends.mean(0))
    margin = SPREADS * jnp.where(
        spread > 0, spread, jnp.maximum(jnp.abs(ends[1]), 1)
    )  # if it has never varied
    # A reduction comes last, or XLA would work out the limits anew for each element of the batch.
    below, above = (candidates + margin).max(0)
    return jnp.where(batch < -below, -below, jnp.where(batch > above, above, batch))


def limited_rewards(
    returns: "Moments",
    reward: Array,
    ended: Array,
    counted: Array,
    gamma: jax.Array | float,
    collectives: Collectives = SINGLE_DEVICE,
    xp: ModuleType = jnp,
) -> Array:
    """Returns a rollout's rewards, limited so that none more than doubles the scale of the `returns`.

    That lets a sparse reward count in full after a few times, however rare it is. Arrays are
    `[steps, agents]`, and a step that is not `counted` gets 0.
    """
    usual = bulk(xp.abs(reward).ravel(), counted.ravel(), collectives, xp)[1]
    total = xp.sqrt(returns.count) * xp.sqrt(returns.var + xp.square(returns.mean))
    # Unless it ends its episode, a reward is in the returns of the later steps too.
    room = total * xp.sqrt(3 * xp.where(ended, 1, xp.maximum(1 - gamma**2, 1e-3)))
    limit = xp.maximum(room, SPREADS * xp.where((usual > 0) | (total > 0), usual, 1))
    return xp.where(counted, xp.clip(reward, -limit, limit), 0)
