"""The kernel for values and for a policy's raw outputs: a body and its head at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.layers import Network, Packed
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.ops import Ref, Slice, block_index, repeat
from ppo_jax.backends.pallas.tuning import Tuning

# With no gradient to hold, several times as many programs fit on the device at once.
_MORE_PROGRAMS = 4


def forward_grid(rows: int, tuning: Tuning) -> tuple[int]:
    """Returns the grid of a kernel that makes a forward pass over so many rows."""
    return (tuning.split_rows(rows, _MORE_PROGRAMS * tuning.programs)[0],)


def for_own_rows(rows: int, tuning: Tuning, one_pass: Callable[[Slice], None]) -> None:
    """Calls `one_pass` for each block of rows that falls to this program. The last may pass the end."""
    program, passes = pl.program_id(0), tuning.split_rows(rows, _MORE_PROGRAMS * tuning.programs)[1]
    repeat(passes, lambda i: one_pass(((program * passes + i) * tuning.rows, tuning.rows)))


def forward(
    layout: Layout, tuning: Tuning, interpret: bool, packed: Packed, features: jax.Array, columns: Slice
) -> jax.Array:
    """Returns some `columns` of the outputs of the layout's one body, for `features` `[rows, width]`."""
    count = len(features)

    def mlp_forward(packed_refs: Packed, features_ref: Ref, out_ref: Ref) -> None:
        network = Network(packed_refs, 0, layout, tuning, interpret)

        def one_pass(rows: Slice) -> None:
            chunks = [
                triton.load(features_ref, block_index(rows, part), interpret) for part in layout.slices[0]
            ]
            outputs, _ = network.forward(chunks)
            triton.store(out_ref, block_index(rows, (-columns[0], layout.widths[-1])), outputs, interpret)

        for_own_rows(count, tuning, one_pass)

    shape = jax.ShapeDtypeStruct((count, columns[1]), jnp.float32)
    kernel = triton.launch(mlp_forward, forward_grid(count, tuning), shape, tuning, interpret)
    return kernel(packed, features.astype(jnp.float32))
