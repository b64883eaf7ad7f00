"""Angles that stay small, so that float32 keeps its precision however often a joint goes round."""

import math

import jax
import jax.numpy as jnp


def wrap(angle: jax.Array) -> jax.Array:
    """The same angle within [-pi, pi]."""
    return angle - math.tau * jnp.round(angle / math.tau)
