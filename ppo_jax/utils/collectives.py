"""Sums over all devices, from code that sees one device's envs. On a single device they add no operation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

AXIS = "envs"


@dataclass(frozen=True)
class Collectives:
    count: int = 1

    def psum(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.psum(x, AXIS)

    def pmean(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.pmean(x, AXIS)

    def pmax(self, x: Any) -> Any:
        return x if self.count == 1 else jax.lax.pmax(x, AXIS)

    def offset(self, rows: int) -> Any:
        """Where this device's `rows` begin among all."""
        return 0 if self.count == 1 else jax.lax.axis_index(AXIS) * rows

    def keys(self, key: jax.Array, rows: int) -> jax.Array:
        """A random stream for each of this device's rows, which is the same on any number of devices."""
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.offset(rows) + jnp.arange(rows))

    def average(self, x: jax.Array, counted: jax.Array | None = None, axis: int | None = None) -> jax.Array:
        """The mean of the elements where `counted`, which broadcasts against `x`. 0 if there are none."""
        if counted is None:
            return self.pmean(x.mean(axis))
        total, count = self.psum((jnp.where(counted, x, 0.0).sum(axis), counted.sum(axis)))
        return total / jnp.maximum(count, 1)

    def moments(
        self, x: jax.Array, counted: jax.Array | None = None, axis: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and the variance."""
        mean = self.average(x, counted, axis)
        centred = x - (mean if axis is None else jnp.expand_dims(mean, axis))
        return mean, self.average(jnp.square(centred), counted, axis)


SINGLE_DEVICE = Collectives()
