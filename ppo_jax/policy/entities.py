"""Lists of objects, `[slots, features]`, in which a row of zeros is an empty slot.

Among the features, an object's row ends in a 1, and an empty slot's is all zeros. attention.py encodes them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.policy import normalizer, outliers
from ppo_jax.policy.normalizer import Moments
from ppo_jax.utils.collectives import Collectives

_SMALLEST = float(np.finfo(np.float32).tiny)  # runtimes disagree on whether a smaller number is 0


def is_present(raw: jax.Array) -> jax.Array:
    """Returns which slots of raw lists `[..., slots, features]` hold an object. A NaN counts as one."""
    return ~(jnp.abs(raw.astype(jnp.float32)).max(-1) < _SMALLEST)


def marked(normalized: jax.Array, raw: jax.Array) -> jax.Array:
    """Returns the features of lists, `[batch, slots, features + 1]`."""
    present = is_present(raw).astype(jnp.float32)[..., None]
    return jnp.concatenate([normalized * present, present], -1)


def as_one_list(frames: jax.Array) -> jax.Array:
    """Joins the features of several frames, `[batch, frames, slots, width]`, since a slot may change hands.

    Each earlier frame gets a column before the last, which is 1 for its objects.
    """
    batch, count, slots, width = frames.shape
    x = frames.reshape(batch, count * slots, width)
    present = x[..., -1:]
    ages = np.repeat(np.eye(count, count - 1, dtype=np.float32), slots, 0)
    return jnp.concatenate([x[..., :-1], present * ages, present], -1)


def in_one_order(x: jax.Array) -> jax.Array:
    """Sorts the slots of features `[batch, slots, width]`, so that sums over them always round alike."""
    # Unrelated factors give different objects different keys, even if their features are whole numbers.
    keys = (x * np.sin(np.arange(1, x.shape[2] + 1), dtype=np.float32)).sum(2)
    _, order = jax.lax.top_k(keys, x.shape[1])
    return jax.vmap(lambda rows, slots: rows[slots])(x, order)


def update_moments(
    moments: Moments, raw: jax.Array, counted: jax.Array | None, collectives: Collectives
) -> Moments:
    """Does what `normalizer.update` does, with each object of `raw` `[n, slots, features]` as a sample."""
    present = is_present(raw) if counted is None else is_present(raw) & counted[:, None]
    # The limits come from a few slots. In sparse lists those would be empty, so each takes its list's first
    # object.
    first = jnp.take_along_axis(raw, present.argmax(1)[:, None, None], 1)
    samples = jnp.where(present[..., None], raw, first).reshape(-1, *moments.mean.shape)
    per_slot = len(samples) // present.size  # all its features, if they share their statistics too
    is_object = jnp.repeat(present.any(1), raw.shape[1] * per_slot)
    samples = outliers.limited(moments, samples, is_object, collectives)
    return normalizer.merge(moments, samples, jnp.repeat(present.ravel(), per_slot), collectives)
