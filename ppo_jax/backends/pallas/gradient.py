"""The kernel for a minibatch's forward pass, loss and backward pass.

The grid is programs by bodies. Each program writes the sums over its own rows, and XLA adds those up,
so no two programs write to one place and the result does not depend on their order.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Samples
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layers import (
    Network,
    Operand,
    Packed,
    Ref,
    Span,
    block_offsets,
    dot,
    for_backward,
    iota,
    repeat,
)
from ppo_jax.backends.pallas.layout import SCALARS, Layout, pad
from ppo_jax.backends.pallas.loss import Scalars, actor_loss, line_up_actions
from ppo_jax.backends.pallas.tuning import MIN_SIDE, Tuning
from ppo_jax.policy.policy import Params

_SLABS = 16  # XLA's products over all rows are cut into so many, or a few blocks would do all the work


class Table(NamedTuple):
    """A rollout as the kernel reads it: float32, a sample to a row, tile after tile."""

    features: Any  # [rows, padded features]
    taken: Any  # [rows, padded outputs]
    log_prob: Any
    advantage: Any
    target: Any


class _Sums(NamedTuple):
    """What a program adds up over its passes. Reducing across warps is slow, so it waits for the end."""

    stats: LossStats  # each [rows]
    vectors: dict[int, jax.Array]  # by offset, [rows, size]: the gradients of log_std and the head's bias
    biases: dict[int, jax.Array]  # by offset, [size, 16]: those of the hidden layers' biases
    weights: dict[tuple[int, Span, Span], jax.Array]  # by block; transposed where it is wider than high


def tabulate(layout: Layout, samples: Samples) -> Table:
    """From tiled `samples`."""
    count = samples.log_prob.size
    rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[3:]), samples)
    features = pad(rows.features.vector, count, layout.widths[0])
    taken = pad(line_up_actions(layout.mlp, rows), count, layout.widths[-1])
    table = Table(features, taken, rows.log_prob, rows.advantage, rows.target)
    return Table(*(x.astype(jnp.float32) for x in table))


@dataclass(frozen=True)
class Gradient:
    """The gradient on minibatches of `tiles` tiles, each of `block` rows."""

    layout: Layout
    tuning: Tuning
    interpret: bool
    tiles: int
    block: int

    @property
    def _rows(self) -> int:
        return self.tiles * self.block

    @property
    def _deal(self) -> tuple[int, int]:
        return self.tuning.deal(self._rows, self.tuning.programs // len(self.layout.mlp.bodies))

    def __call__(
        self, params: Params, scalars: Scalars, table: Table, tiles: jax.Array
    ) -> tuple[Params, LossStats]:
        layout, streamed = self.layout, self.tuning.streamed
        programs, bodies = self._deal[0], len(layout.mlp.bodies)
        packed = Packed.of([layout.pack(params, body, scalars) for body in layout.mlp.bodies], self.tuning)

        def written_out(width: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((bodies, programs * self.tuning.rows, width), jnp.bfloat16)

        def mlp_gradient(*refs: Any) -> None:
            self._program(*refs)

        size = layout.weights_at[0] if streamed else layout.size
        shapes = (
            jax.ShapeDtypeStruct((programs, bodies, size), jnp.float32),
            [(written_out(a), written_out(b)) for a, b in layout.shapes if streamed],
        )
        kernel = triton.launch(mlp_gradient, (programs, bodies), shapes, self.tuning, self.interpret)
        parts, factors = kernel(packed, table, tiles)
        products = (_weight_gradient(x, delta, math.gcd(programs, _SLABS)) for x, delta in factors)
        means = jnp.concatenate([parts.sum(0), *products], 1) / self._rows
        stats = LossStats(*means[0, : len(LossStats._fields)])
        critic_stats = LossStats(*means[-1, : len(LossStats._fields)])
        return layout.unpack(means), stats._replace(value_loss=critic_stats.value_loss)

    def _program(self, packed: Packed, table: Table, tiles_ref: Ref, out_ref: Ref, factor_refs: Any) -> None:
        layout, tuning, passes = self.layout, self.tuning, self._deal[1]
        program, body = pl.program_id(0), pl.program_id(1)
        network = Network(packed, body, layout, tuning, self.interpret)
        scalars = Scalars(*(packed.exact[body, i] for i in range(len(Scalars._fields))))
        # A product with a column of ones sums over rows on the tensor cores.
        ones = jnp.where(iota((tuning.rows, MIN_SIDE), 1) == 0, 1.0, 0.0).astype(jnp.bfloat16)

        def one_pass(i: jax.Array) -> _Sums:
            first = pl.multiple_of((program * passes + i) * tuning.rows, tuning.rows)
            rows, real = self._locate(tiles_ref, first)
            outputs, inputs = network.forward(table.features, rows)
            slope, sums = self._loss(network, body, scalars, table, rows, real, outputs)
            if tuning.streamed:
                self._write_inputs(factor_refs, body, first, inputs)
            for layer, columns, delta in network.backward(slope, inputs):
                if layer < layout.layers - 1:
                    sums.biases[layout.bias_at[layer] + columns[0]] = dot(delta, ones, (0, 0))
                if tuning.streamed:
                    factor_refs[layer][1][body, pl.ds(first, tuning.rows), pl.ds(*columns)] = delta
                    continue
                for x, span in zip(inputs[layer], layout.spans[layer], strict=True):
                    # Hopper's fast instruction needs 64 rows in a result, so the longer side goes first.
                    pair = (delta, for_backward(x)) if span[1] < columns[1] else (for_backward(x), delta)
                    sums.weights[layer, span, columns] = dot(*pair, (0, 0))
            return sums

        self._write_sums(out_ref, program, body, repeat(passes, one_pass))

    def _locate(self, tiles_ref: Ref, first: jax.Array) -> tuple[Any, jax.Array | None]:
        """Where the minibatch's rows from `first` on are in the table, and which are not past its end."""
        rows, block, (programs, passes) = self.tuning.rows, jnp.int32(self.block), self._deal
        place = first + iota((rows,), 0)
        real = place < self._rows if programs * passes * rows > self._rows else None
        if self.block % rows == 0:
            first = jnp.minimum(first, self._rows - rows)
            start = tiles_ref[lax.div(first, block)] * block + lax.rem(first, block)
            return pl.ds(pl.multiple_of(start, rows), rows), real
        place = jnp.minimum(place, self._rows - 1)
        return tiles_ref[lax.div(place, block)] * block + lax.rem(place, block), real

    def _loss(
        self,
        network: Network,
        body: jax.Array,
        c: Scalars,
        table: Table,
        rows: Any,
        real: jax.Array | None,
        outputs: jax.Array,
    ) -> tuple[jax.Array, _Sums]:
        """The loss's slope in this body's outputs, and the sums that need no backward pass."""
        layout, mlp = self.layout, self.layout.mlp
        log_std = network.vector(layout.log_std_at, layout.widths[-1])
        taken, log_prob, advantage = table.taken[rows, :], table.log_prob[rows], table.advantage[rows]
        slope, log_std_slope, stats = actor_loss(mlp, outputs, log_std, taken, log_prob, advantage, c)
        is_value = iota(outputs.shape, 1) == mlp.value_column
        error = jnp.where(is_value, outputs - table.target[rows][:, None], 0.0)
        # Separate bodies run the same code, and what one computes of the other's loss goes unread.
        value_slope = 2 * c.value_coef * error
        slope = slope + value_slope if mlp.shared else jnp.where(body == 0, slope, value_slope)
        stats = stats._replace(value_loss=(error * error).sum(1))
        if real is not None:
            slope, log_std_slope = (jnp.where(real[:, None], x, 0.0) for x in (slope, log_std_slope))
            stats = LossStats(*(jnp.where(real, x, 0.0) for x in stats))
        return slope, _Sums(stats, {layout.log_std_at: log_std_slope, layout.bias_at[-1]: slope}, {}, {})

    def _write_inputs(
        self, refs: Any, body: jax.Array, first: jax.Array, inputs: list[list[Operand]]
    ) -> None:
        for (ref, _), chunks, spans in zip(refs, inputs, self.layout.spans[:-1], strict=True):
            for x, span in zip(chunks, spans, strict=True):
                ref[body, pl.ds(first, self.tuning.rows), pl.ds(*span)] = for_backward(x)

    def _write_sums(self, out_ref: Ref, program: jax.Array, body: jax.Array, sums: _Sums) -> None:
        scalars = jnp.zeros(SCALARS, jnp.float32)
        for i, stat in enumerate(sums.stats):
            scalars = jnp.where(iota((SCALARS,), 0) == i, stat.sum(), scalars)
        vectors = {0: scalars} | {at: x.sum(0) for at, x in sums.vectors.items()}
        for at, x in (vectors | {at: x.sum(1) for at, x in sums.biases.items()}).items():
            out_ref[program, body, pl.ds(at, len(x))] = x
        for (layer, rows, columns), x in sums.weights.items():
            offsets = block_offsets(self.layout, layer, rows, columns)
            out_ref[program, body, offsets] = x.T if rows[1] < columns[1] else x


def _weight_gradient(x: jax.Array, delta: jax.Array, slabs: int) -> jax.Array:
    """`[bodies, inputs * outputs]`, from a layer's inputs and slopes `[bodies, rows, ...]`."""
    x, delta = (a.reshape(len(a), slabs, -1, a.shape[2]) for a in (x, delta))
    products = jnp.einsum("bsri,bsro->bsio", x, delta, preferred_element_type=jnp.float32)
    return products.sum(1).reshape(len(x), -1)
