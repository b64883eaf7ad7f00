"""Running moments, and the scaling of observations and rewards by them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

OBS_LIMIT = 10.0  # normalized observations are clipped to this many standard deviations


class Moments(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # []; a float, since int32 ends at 2.1 billion
    mean: jax.Array  # [...]
    var: jax.Array  # [...]


def no_moments(shape: tuple[int, ...]) -> Moments:
    """Moments of no data, under which both scalings are the identity."""
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.zeros(shape))


def update(
    moments: Moments,
    batch: jax.Array,
    counted: jax.Array | None = None,
    collectives: Collectives = SINGLE_DEVICE,
) -> Moments:
    """Merges in a batch `[n, ...]`, or its rows where `counted`, by Chan's pairwise formula.

    Along an axis where the moments have size 1, all elements are samples of one quantity.
    """
    if pooled := [axis for axis, size in enumerate(moments.mean.shape, 1) if size < batch.shape[axis]]:
        batch = jnp.moveaxis(batch, pooled, range(len(pooled))).reshape(-1, *moments.mean.shape)
    added: Any = float(len(batch) * collectives.count)
    sample = batch[0]
    if counted is not None:
        counted = jnp.tile(counted, len(batch) // len(counted))
        added, sample = collectives.psum(counted.sum(dtype=jnp.float32)), batch[counted.argmax()]
        counted = counted.reshape(-1, *[1] * moments.mean.ndim)
    # Summing offsets from one sample keeps a large constant from swamping a small spread.
    sample = collectives.pmax(sample)
    mean_offset, batch_var = collectives.moments(batch - sample, counted, axis=0)
    count = moments.count + added
    share = added / jnp.maximum(count, 1)
    shift = (sample - moments.mean) + mean_offset
    var = (1 - share) * moments.var + share * batch_var + jnp.square(jnp.sqrt(share * (1 - share)) * shift)
    return Moments(count, moments.mean + share * shift, var)


def standardize(moments: Moments, x: jax.Array) -> jax.Array:
    """Centres and scales `x`. A feature that has never varied is only centred."""
    # The floors keep rounding noise from being blown up into a signal, whatever the feature's units.
    floor = jnp.maximum(1e-6 * jnp.abs(moments.mean), 1e-8)
    std = jnp.where(moments.var > 0, jnp.maximum(jnp.sqrt(moments.var), floor), 1.0)
    return jnp.clip((x - moments.mean) * (1 / std), -OBS_LIMIT, OBS_LIMIT)


def reward_scale(returns: Moments) -> jax.Array:
    """The root mean square of discounted returns: the unit in which the critic works.

    Unlike their standard deviation it does not vanish when all returns are alike, so scaled rewards
    need no clipping and values convert back exactly.
    """
    square = returns.var + jnp.square(returns.mean)
    return jnp.where(square > 0, jnp.sqrt(square), 1.0)
