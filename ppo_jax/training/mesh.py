"""Splits a program's arrays among devices. On one, it is compiled as if there were no mesh.

A description of axes is a prefix of a pytree, with a number for each part: the axis that is cut among the
devices, or `REPLICATED` for a part that each device holds whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ppo_jax.utils.collectives import AXIS_NAME, REPLICATED, Collectives


class EnvMesh:
    """A row of devices, among which a run's envs, or the runs of a sweep, are split."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.collectives = Collectives(len(devices))
        self._mesh = jax.sharding.Mesh(np.array(devices), (AXIS_NAME,)) if len(devices) > 1 else None

    @classmethod
    def of(cls, limit: int | None, one_per_process: bool = False) -> "EnvMesh":
        """Returns the devices of all processes, and at most `limit` of each."""
        by_process = [[d for d in jax.devices() if d.process_index == i] for i in range(jax.process_count())]
        count = 1 if one_per_process else min(limit or jax.device_count(), *map(len, by_process))
        return cls([device for devices in by_process for device in devices[:count]])

    @classmethod
    def dividing(cls, count: int, limit: int | None) -> "EnvMesh":
        """Returns the most devices of this process, up to `limit`, whose number divides `count`."""
        devices = jax.local_devices()[:limit]
        return cls(devices[: max(n for n in range(1, len(devices) + 1) if count % n == 0)])

    def _shardings(self, axes: Any) -> Any:
        assert self._mesh
        return jax.tree.map(lambda spec, mesh=self._mesh: NamedSharding(mesh, spec), _specs(axes))

    def shard_map(self, function: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
        """Jits a function that sees one device's share."""
        if self._mesh:
            # Every sum across devices is written out, so jax must add none of its own to a gradient.
            function = jax.shard_map(
                function, mesh=self._mesh, in_specs=_specs(inputs), out_specs=_specs(outputs), check_vma=False
            )
        return self.jit(function, inputs, outputs, **options)

    def jit(self, function: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
        """Jits a function that sees whole arrays."""
        if self._mesh:
            options |= {"in_shardings": self._shardings(inputs), "out_shardings": self._shardings(outputs)}
        return jax.jit(function, **options)

    def place(self, tree: Any, axes: Any) -> Any:
        """Copies whole arrays into buffers that may be donated. A process reads only its devices' shares."""
        if not self._mesh:  # on a CPU, `device_put` alone can share numpy's buffer
            return jax.tree.map(lambda x: jax.device_put(x, may_alias=False), tree)

        def put(x: Any, sharding: NamedSharding) -> jax.Array:
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(
                    put(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x)
                )
            whole = np.asarray(x)
            return jax.make_array_from_callback(
                whole.shape, sharding, lambda part: whole[part].copy(), whole.dtype
            )

        return jax.tree.map(
            lambda sharding, part: jax.tree.map(lambda x: put(x, sharding), part), self._shardings(axes), tree
        )

    def from_local(self, tree: Any, axis: int) -> Any:
        """Returns the whole arrays, of which each process gives its one device's share."""
        if not self._mesh:
            return tree
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._shardings(axis), x.copy()), tree
        )

    def local(self, tree: Any) -> Any:
        """Returns what this process's first device holds. It neither copies nor waits."""
        return jax.tree.map(lambda x: x.addressable_data(0), tree) if self._mesh else tree


def _specs(axes: Any) -> Any:
    return jax.tree.map(
        lambda axis: PartitionSpec() if axis == REPLICATED else PartitionSpec(*[None] * axis, AXIS_NAME), axes
    )
