"""The kernel that adds a minibatch's partial gradients up, always in the same order."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.algo.losses import LossStats
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.ops import Ref, block_index, repeat
from ppo_jax.backends.pallas.tuning import Tuning, side

_COLUMNS = 64  # that one program adds up; few, so that a small network still occupies a whole GPU
_PARTIALS = 128  # the most that it reads at once


class MeanGradient(NamedTuple):
    """The gradient of a minibatch's mean loss."""

    packed: Any  # [bodies, layout.size], with 0 for padding
    squares: Any  # [blocks]: their sum is the square of its norm
    statistics: Any  # [bodies, columns]; see `loss_stats`

    def loss_stats(self) -> LossStats:
        """Returns the loss's statistics, inside a kernel or outside one."""
        critic = self.statistics.shape[0] - 1
        bodies = (critic if name == "value_loss" else 0 for name in LossStats._fields)
        return LossStats(*(self.statistics[body, i] for i, body in enumerate(bodies)))


def reduce_partials(layout: Layout, interpret: bool, segments: list[jax.Array], rows: int) -> MeanGradient:
    """Returns the mean over `rows` samples, from sums over parts of them.

    Args:
        segments: Arrays `[bodies, partials, size]` whose last axes, end to end, are the layout's vector.
    """
    blocks = layout.size // _COLUMNS

    def mlp_reduce(segment_refs: list[Ref], is_param_ref: Ref, out: MeanGradient) -> None:
        block, body = pl.program_id(0), pl.program_id(1)
        first = pl.multiple_of(block * _COLUMNS, _COLUMNS)

        def reduce_block(ref: Ref, start: int) -> None:
            count = min(side(ref.shape[1]), _PARTIALS)

            def load(i: jax.Array) -> jax.Array:
                index = block_index((i * count, count), (first - start, _COLUMNS))
                return triton.load(ref, (body, *index), interpret)

            mean = repeat(-(-ref.shape[1] // count), load).sum(0) / rows
            gradient = jnp.where(is_param_ref[body, pl.ds(first, _COLUMNS)], mean, 0.0)
            out.packed[body, pl.ds(first, _COLUMNS)] = gradient
            out.squares[body * blocks + block] = (gradient * gradient).sum()

            @pl.when(block == 0)
            def _() -> None:
                out.statistics[body, :] = mean

        start = 0
        for ref in segment_refs:
            pl.when((first >= start) & (first < start + ref.shape[2]))(
                functools.partial(reduce_block, ref, start)
            )
            start += ref.shape[2]

    sizes = (layout.bodies, layout.size), (layout.bodies * blocks,), (layout.bodies, _COLUMNS)
    shapes = MeanGradient(*(jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes))
    kernel = triton.launch(mlp_reduce, (blocks, layout.bodies), [shapes], Tuning(), interpret)
    return kernel(segments, layout.is_param)[0]
