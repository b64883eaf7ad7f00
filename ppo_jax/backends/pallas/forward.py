"""The kernel for acting and for values: a body and its head in one launch."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layers import Network, Packed, Ref, iota, repeat
from ppo_jax.backends.pallas.layout import Layout, pad
from ppo_jax.backends.pallas.tuning import Tuning

# With no gradient to hold, several times as many programs fit on the device at once.
_MORE_PROGRAMS = 4


def forward(
    layout: Layout, tuning: Tuning, interpret: bool, packed: jax.Array, x: jax.Array, column: int | None
) -> jax.Array:
    """The padded outputs `[rows, columns]` for features `x`, or only one `column` of them, `[rows]`."""
    programs, passes = tuning.deal(len(x), _MORE_PROGRAMS * tuning.programs)
    padded = programs * passes * tuning.rows

    def mlp_forward(packed_refs: Packed, x_ref: Ref, out_ref: Ref) -> None:
        program = pl.program_id(0)
        network = Network(packed_refs, 0, layout, tuning, interpret)

        def one_pass(i: jax.Array) -> None:
            rows = pl.ds(pl.multiple_of((program * passes + i) * tuning.rows, tuning.rows), tuning.rows)
            outputs, _ = network.forward(x_ref, rows)
            if column is None:
                out_ref[rows, :] = outputs
            else:
                out_ref[rows] = jnp.where(iota(outputs.shape, 1) == column, outputs, 0.0).sum(1)

        repeat(passes, one_pass)

    shape = jax.ShapeDtypeStruct((padded, layout.widths[-1]) if column is None else (padded,), jnp.float32)
    kernel = triton.launch(mlp_forward, (programs,), shape, tuning, interpret)
    features = pad(x.astype(jnp.float32), padded, layout.widths[0])
    outputs: jax.Array = kernel(Packed.of([packed], tuning), features)
    return outputs[: len(x)]
