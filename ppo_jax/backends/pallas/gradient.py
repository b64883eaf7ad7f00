"""The kernel for a minibatch's forward pass, loss and backward pass.

The grid is programs by bodies. Each program writes the sums over its own rows, and `reduction` adds those up,
so no two programs write to one place and the result does not depend on their order.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import LossStats, clip_value_error
from ppo_jax.algo.minibatches import Minibatch, TrainBatch
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layers import Chunk, Network, Packed, block_offsets, for_backward
from ppo_jax.backends.pallas.layout import STATS, Layout
from ppo_jax.backends.pallas.loss import actor_loss, line_up_actions
from ppo_jax.backends.pallas.mlp import body_input
from ppo_jax.backends.pallas.ops import Ref, Slice, dot, iota, repeat, vector_of
from ppo_jax.backends.pallas.reduction import MeanGradient, reduce_partials
from ppo_jax.backends.pallas.tuning import MIN_SIDE, Tuning

_SLABS = 16  # XLA's products over all rows are cut into so many, or a few blocks would do all the work


class Table(NamedTuple):
    """A rollout as the kernel reads it: float32, a sample to a row, tile after tile."""

    features: Any  # [rows, padded features], the critic's
    taken: Any  # [rows, padded outputs]
    log_prob: Any
    advantage: Any
    target: Any
    active: Any  # 1 or 0


class Inputs(NamedTuple):
    """What the kernel reads that stays the same throughout an update."""

    table: Table
    minibatches: Minibatch  # stacked; the kernel picks its own, since slicing them would take a launch
    coefficients: Any  # `Hyperparams` as one vector


class _Sums(NamedTuple):
    """What a program adds up over its passes. Reducing across warps is slow, so it comes last."""

    stats: LossStats  # each [rows]
    vectors: dict[int, jax.Array]  # by offset, [rows, size]: the gradients of log_std and the head's bias
    biases: dict[int, jax.Array]  # by offset, [size, 16]: those of the hidden layers' biases
    weights: dict[tuple[int, Slice, Slice], jax.Array]  # by block; transposed where it is wider than high


def tabulate(layout: Layout, batch: TrainBatch) -> Table:
    """Returns the table of a tiled batch."""

    def padded(x: jax.Array, width: int) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, width - x.shape[1])])

    rows = jax.tree.map(lambda x: x.reshape(batch.log_prob.size, *x.shape[3:]), batch)
    features = padded(body_input(layout.last_body, rows.features), layout.widths[0])
    taken = padded(line_up_actions(layout.mlp, rows), layout.widths[-1])
    table = Table(features, taken, rows.log_prob, rows.advantage, rows.target, rows.active)
    return jax.tree.map(lambda x: x.astype(jnp.float32), table)


def stack_coefficients(hp: Hyperparams) -> jax.Array:
    """Returns `Inputs.coefficients`. The last, `value_clip`, is left out if it is off."""
    return jnp.stack(jax.tree.leaves(hp))


def read_coefficients(ref: Ref) -> Hyperparams:
    """Returns the scalars in `Inputs.coefficients`, inside a kernel."""
    return Hyperparams(*(ref[i] for i in range(ref.shape[0])))


@dataclass(frozen=True)
class Gradient:
    """Computes the loss's gradient on minibatches of `tiles` tiles, each of `block` rows."""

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
        return self.tuning.split_rows(self._rows, self.tuning.programs // self.layout.bodies)

    def __call__(self, params: Packed, inputs: Inputs, totals: jax.Array) -> MeanGradient:
        """Returns the gradient on the minibatch whose index is `totals[0]`, as in `UpdateState`."""
        layout, streamed, programs = self.layout, self.tuning.streamed, self._deal[0]

        def written_out(width: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((layout.bodies, programs * self.tuning.rows, width), jnp.bfloat16)

        def mlp_gradient(*refs: Any) -> None:
            self._program(*refs)

        size = layout.weights_at[0] if streamed else layout.size
        shapes = (
            jax.ShapeDtypeStruct((layout.bodies, programs, size), jnp.float32),
            [(written_out(a), written_out(b)) for a, b in layout.shapes if streamed],
        )
        kernel = triton.launch(mlp_gradient, (programs, layout.bodies), shapes, self.tuning, self.interpret)
        partials, factors = kernel(params, inputs, totals)
        products = [_weight_partials(x, delta, math.gcd(programs, _SLABS)) for x, delta in factors]
        return reduce_partials(layout, self.interpret, [partials, *products], self._rows)

    def _program(
        self, params: Packed, inputs: Inputs, totals_ref: Ref, out_ref: Ref, factor_refs: Any
    ) -> None:
        layout, tuning, passes, table = self.layout, self.tuning, self._deal[1], inputs.table
        program, body, step = pl.program_id(0), pl.program_id(1), totals_ref[0].astype(jnp.int32)
        network = Network(params, body, layout, tuning, self.interpret)
        hp, minibatches = read_coefficients(inputs.coefficients), inputs.minibatches
        mean, factor = minibatches.advantage_mean[step], minibatches.advantage_factor[step]
        active_factor = minibatches.active_factor[step]
        # A product with a column of ones sums over rows on the tensor cores.
        ones = jnp.where(iota((tuning.rows, MIN_SIDE), 1) == 0, 1.0, 0.0).astype(jnp.bfloat16)

        def one_pass(i: jax.Array) -> _Sums:
            first = pl.multiple_of((program * passes + i) * tuning.rows, tuning.rows)
            rows, real = self._locate(minibatches.tiles, step, first)
            outputs, chunks = network.forward(
                [table.features[rows, pl.ds(*part)] for part in layout.slices[0]]
            )
            advantage = (table.advantage[rows] - mean) * factor
            weight = table.active[rows] * active_factor
            grad, sums = self._loss(network, body, hp, table, rows, real, outputs, advantage, weight)
            if tuning.streamed:
                self._write_inputs(factor_refs, body, first, chunks)
            for layer, columns, delta in network.backward(grad, chunks):
                if layer < layout.layers - 1:
                    sums.biases[layout.bias_at[layer] + columns[0]] = dot(delta, ones, (0, 0))
                if tuning.streamed:
                    factor_refs[layer][1][body, pl.ds(first, tuning.rows), pl.ds(*columns)] = delta
                    continue
                for x, part in zip(chunks[layer], layout.slices[layer], strict=True):
                    # Hopper's fast instruction needs 64 rows in a result, so the longer side goes first.
                    pair = (delta, for_backward(x)) if part[1] < columns[1] else (for_backward(x), delta)
                    sums.weights[layer, part, columns] = dot(*pair, (0, 0))
            return sums

        self._write_sums(out_ref, body, program, repeat(passes, one_pass))

    def _locate(self, tiles_ref: Ref, step: jax.Array, first: jax.Array) -> tuple[Any, jax.Array | None]:
        """Returns where the minibatch's rows from `first` on are in the table, and which are within it."""
        rows, block, (programs, passes) = self.tuning.rows, jnp.int32(self.block), self._deal
        place = first + iota((rows,), 0)
        real = place < self._rows if programs * passes * rows > self._rows else None
        if self.block % rows == 0:
            first = jnp.minimum(first, self._rows - rows)
            start = tiles_ref[step, lax.div(first, block)] * block + lax.rem(first, block)
            return pl.ds(pl.multiple_of(start, rows), rows), real
        place = jnp.minimum(place, self._rows - 1)
        return tiles_ref[step, lax.div(place, block)] * block + lax.rem(place, block), real

    def _loss(
        self,
        network: Network,
        body: jax.Array,
        hp: Hyperparams,
        table: Table,
        rows: Any,
        real: jax.Array | None,
        outputs: jax.Array,
        advantage: jax.Array,
        weight: jax.Array,
    ) -> tuple[jax.Array, _Sums]:
        """Returns the loss's gradient in this body's outputs, and the sums that need no backward pass.

        Args:
            real: Which rows are within the minibatch, if it ends before the last pass does.
            weight: Of each row, as in `algo.losses`: 0 for an absent agent.
        """
        layout, mlp = self.layout, self.layout.mlp
        log_std = network.vector(layout.log_std_at, layout.widths[-1])
        taken, log_prob = table.taken[rows, :], table.log_prob[rows]
        grad, log_std_grad, stats = actor_loss(mlp, outputs, log_std, taken, log_prob, advantage, hp)
        is_value = iota(outputs.shape, 1) == mlp.value_column
        error = jnp.where(is_value, outputs - table.target[rows][:, None], 0.0)
        value_grad = 2 * hp.value_coef * error
        if hp.value_clip is not None:
            larger = clip_value_error(error, table.advantage[rows][:, None], hp.value_clip)
            value_grad, error = jnp.where(larger == error, value_grad, 0.0), jnp.where(is_value, larger, 0.0)
        # Separate bodies run the same code, and what one computes of the other's loss goes unread.
        grad = grad + value_grad if mlp.shared else jnp.where(body == 0, grad, value_grad)
        stats = stats._replace(value_loss=(error * error).sum(1))
        # An absent row's ratio may be infinite, so a weight of 0 is not enough to remove it.
        real = weight > 0 if real is None else real & (weight > 0)
        grad, log_std_grad = (
            jnp.where(real[:, None], weight[:, None] * x, 0.0) for x in (grad, log_std_grad)
        )
        stats = LossStats(*(jnp.where(real, weight * x, 0.0) for x in stats))
        return grad, _Sums(stats, {layout.log_std_at: log_std_grad, layout.bias_at[-1]: grad}, {}, {})

    def _write_inputs(self, refs: Any, body: jax.Array, first: jax.Array, inputs: list[list[Chunk]]) -> None:
        for (ref, _), chunks, slices in zip(refs, inputs, self.layout.slices[:-1], strict=True):
            for x, part in zip(chunks, slices, strict=True):
                ref[body, pl.ds(first, self.tuning.rows), pl.ds(*part)] = for_backward(x)

    def _write_sums(self, out_ref: Ref, body: jax.Array, program: jax.Array, sums: _Sums) -> None:
        vectors = {0: vector_of([stat.sum() for stat in sums.stats], STATS)}
        vectors |= {at: x.sum(0) for at, x in sums.vectors.items()}
        vectors |= {at: x.sum(1) for at, x in sums.biases.items()}
        for at, x in vectors.items():
            out_ref[body, program, pl.ds(at, len(x))] = x
        for (layer, rows, columns), x in sums.weights.items():
            offsets = block_offsets(self.layout, layer, rows, columns)
            out_ref[body, program, offsets] = x.T if rows[1] < columns[1] else x


def _weight_partials(x: jax.Array, delta: jax.Array, slabs: int) -> jax.Array:
    """Returns `[bodies, slabs, inputs * outputs]`, from a layer's `x` and `delta`, `[bodies, rows, ...]`."""
    x, delta = (a.reshape(len(a), slabs, -1, a.shape[2]) for a in (x, delta))
    products = jnp.einsum("bsri,bsro->bsio", x, delta, preferred_element_type=jnp.float32)
    return products.reshape(len(x), slabs, -1)
