"""Sums and averages over all devices, for code that sees one device's share of the envs."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

AXIS_NAME = "envs"

# These stand in for the arrays of a state, to say along which axis the devices split each one.
REPLICATED: Any = -1  # each device holds it whole
FIRST_AXIS: Any = 0
SECOND_AXIS: Any = 1


@dataclass(frozen=True)
class Collectives:
    """Wraps jax's collective operations over `count` devices. On one, they add no operation."""

    count: int = 1

    def psum(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.psum(x, AXIS_NAME)

    def pmean(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.pmean(x, AXIS_NAME)

    def pmax(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.pmax(x, AXIS_NAME)

    def all_gather(self, x: Any) -> Any:
        """Returns the arrays of all devices, stacked. It needs several."""
        return jax.lax.all_gather(x, AXIS_NAME)

    def offset(self, rows: int) -> Any:
        """Returns the index, among the rows of all devices, of the first of this device's `rows`."""
        return 0 if self.count == 1 else jax.lax.axis_index(AXIS_NAME) * rows

    def keys(self, key: jax.Array, rows: int) -> jax.Array:
        """Returns a key for each of this device's rows. A row's is the same on any number of devices."""
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.offset(rows) + jnp.arange(rows))

    def average(self, x: jax.Array, counted: jax.Array | None = None, axis: int | None = None) -> jax.Array:
        """Returns the mean of the elements where `counted` is true, or 0 if there are none.

        `counted` broadcasts against `x`.
        """
        if counted is None:
            return self.pmean(x.mean(axis))
        # One count in one form lets XLA share it among all means over the same rows.
        is_one_count = axis is None or counted.size == counted.shape[axis]
        count = counted.ravel().sum(dtype=jnp.float32) if is_one_count else counted.sum(axis)
        total, count = self.psum((jnp.where(counted, x, 0.0).sum(axis), count))
        return total / jnp.maximum(count, 1)

    def moments(
        self, x: jax.Array, counted: jax.Array | None = None, axis: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the mean and the variance of the elements where `counted` is true."""
        mean = self.average(x, counted, axis)
        centred = x - (mean if axis is None else jnp.expand_dims(mean, axis))
        return mean, self.average(jnp.square(centred), counted, axis)


SINGLE_DEVICE = Collectives()
