"""Keeps running means and variances, and scales observations and rewards by them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.policy import outliers
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives


class Moments(NamedTuple):
    """The running mean and variance of some data. The field names are checkpoint keys."""

    count: jax.Array  # type: ignore[assignment]  # []; a float, since int32 ends at 2.1 billion
    mean: jax.Array  # [...]
    var: jax.Array  # [...]


def empty_moments(shape: tuple[int, ...]) -> Moments:
    """Returns the moments of no data, under which both scalings are the identity."""
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.zeros(shape))


def update(
    moments: Moments,
    batch: jax.Array,
    counted: jax.Array | None = None,
    collectives: Collectives = SINGLE_DEVICE,
) -> Moments:
    """Returns the moments with a batch `[n, ...]` merged in, once its outliers are limited.

    Along an axis where the moments have size 1, all elements are samples of one quantity, as the pixels of a
    channel are.

    Args:
        counted: bool `[n]`, the rows to include. The default is all.
        collectives: Combines the batches of all devices.
    """
    if pooled_axes := [axis for axis, size in enumerate(moments.mean.shape, 1) if size < batch.shape[axis]]:
        batch = jnp.moveaxis(batch, pooled_axes, range(len(pooled_axes))).reshape(-1, *moments.mean.shape)
        counted = None if counted is None else jnp.tile(counted, len(batch) // len(counted))
    return merge(moments, outliers.limited(moments, batch, counted, collectives), counted, collectives)


def merge(moments: Moments, batch: jax.Array, counted: jax.Array | None, collectives: Collectives) -> Moments:
    """Returns the moments with a batch of samples merged in as they are, by Chan's pairwise formula."""
    batch_count: Any = float(len(batch) * collectives.count)
    pivot = batch[0]
    if counted is not None:
        batch_count, pivot = collectives.psum(counted.sum(dtype=jnp.float32)), batch[counted.argmax()]
        counted = counted.reshape(-1, *[1] * moments.mean.ndim)
    # Summing offsets from one sample, the pivot, keeps a large constant from swamping a small spread.
    pivot = collectives.pmax(pivot)
    mean_offset, batch_var = collectives.moments(batch - pivot, counted, axis=0)
    count = moments.count + batch_count
    batch_weight = batch_count / jnp.maximum(count, 1)
    mean_shift = (pivot - moments.mean) + mean_offset
    within = (1 - batch_weight) * moments.var + batch_weight * batch_var
    var = within + jnp.square(jnp.sqrt(batch_weight * (1 - batch_weight)) * mean_shift)
    return Moments(count, moments.mean + batch_weight * mean_shift, var)


def std(moments: Moments) -> jax.Array:
    """Returns what each feature is divided by: 1 if it has never varied."""
    # The floors keep rounding noise from being blown up into a signal, whatever the feature's units.
    floor = jnp.maximum(1e-6 * jnp.abs(moments.mean), 1e-8)
    return jnp.where(moments.var > 0, jnp.maximum(jnp.sqrt(moments.var), floor), 1.0)


def standardize(moments: Moments, x: jax.Array, limit: float = 10.0) -> jax.Array:
    """Centres and scales `x`, and clips it to `limit`."""
    scale = std(moments)
    return jnp.clip((x - moments.mean) * (1 / scale), -limit, limit)


def reward_scale(returns: Moments) -> jax.Array:
    """Returns the root mean square of discounted returns, which is the unit in which the critic works.

    Unlike their standard deviation it does not vanish when all returns are alike, so scaled rewards
    need no clipping and values convert back exactly.
    """
    square = returns.var + jnp.square(returns.mean)
    return jnp.where(square > 0, jnp.sqrt(square), 1.0)
