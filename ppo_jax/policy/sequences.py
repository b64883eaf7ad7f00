"""Runs a recurrent cell over sequences: as a plain loop, or in the few launches that suit a GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_MAX_UNROLL = 32  # steps in a trip of the loop on a GPU. The compiler's time grows with them.

# Gives the next state from the gates' input, what the previous output adds to that, and the state.
Step = Callable[[jax.Array, Any, jax.Array], jax.Array]


class Gates(NamedTuple):
    """What a cell's gates read, beside its state."""

    from_input: jax.Array  # float32 [batch, gates], or for sequences [length, batch, gates]
    kernel: jax.Array | None  # [size, gates] for the previous output, in the precision of the products

    def from_hidden(self, state: jax.Array) -> jax.Array | None:
        """Returns the product of the previous output, which leads `state`, with the kernel."""
        if self.kernel is None:
            return None
        output = state[:, : len(self.kernel)].astype(self.kernel.dtype)
        return jnp.matmul(output, self.kernel, preferred_element_type=jnp.float32)


def run(
    step: Step, size: int, gates: Gates, state: jax.Array, ended: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs `[length * batch, size]` and the last state.

    Args:
        state: `[batch, state size]`, before the first step.
        ended: bool `[length, batch]`: the state is cleared after these steps.
    """
    return _scan(step, size, gates, state, ended)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run_unrolled(
    step: Step, size: int, gates: Gates, state: jax.Array, ended: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes `run` in few launches.

    Unrolled, a step needs no launches to read and store its slices, or to count. The kernel's gradient is
    one product over all steps, where autodiff would take one a step.
    """
    return _scan(step, size, gates, state, ended, unroll=_MAX_UNROLL)[0]


def _scan(
    step: Step,
    size: int,
    gates: Gates,
    state: jax.Array,
    ended: jax.Array,
    probe: jax.Array | None = None,
    unroll: int = 1,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Returns the results of `run`, and the output before each step.

    Args:
        probe: Zeros `[length, batch, gates]` to add to each step's product, which get its gradient.
    """

    def advance(state: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        from_input, step_ended, step_probe = inputs
        from_hidden = gates.from_hidden(state)
        following = step(from_input, from_hidden if probe is None else from_hidden + step_probe, state)
        return jnp.where(step_ended[:, None], 0.0, following), (following[:, :size], state[:, :size])

    state, stacked = jax.lax.scan(advance, state, (gates.from_input, ended, probe), unroll=unroll)
    outputs, previous = (x.reshape(ended.size, size) for x in stacked)
    return (outputs, state), previous


def _forward(step: Step, size: int, gates: Gates, state: jax.Array, ended: jax.Array) -> tuple[Any, Any]:
    def with_fixed_kernel(from_input: jax.Array, state: jax.Array, probe: jax.Array | None) -> Any:
        return _scan(step, size, Gates(from_input, gates.kernel), state, ended, probe, _MAX_UNROLL)

    probe = None if gates.kernel is None else jnp.zeros_like(gates.from_input)
    results, pull_back, previous = jax.vjp(with_fixed_kernel, gates.from_input, state, probe, has_aux=True)
    return results, (pull_back, None if gates.kernel is None else previous.astype(gates.kernel.dtype))


def _backward(step: Step, size: int, saved: Any, d_results: Any) -> tuple[Gates, jax.Array, None]:
    pull_back, previous = saved
    d_from_input, d_state, d_from_hidden = pull_back(d_results)
    if previous is None:
        return Gates(d_from_input, None), d_state, None
    d_kernel = previous.T @ jax.lax.collapse(d_from_hidden, 0, 2).astype(previous.dtype)
    return Gates(d_from_input, d_kernel), d_state, None


run_unrolled.defvjp(_forward, _backward)
