"""This module holds the recurrent cells, which run over one step or over sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import MemoryConfig

_FORGET_BIAS = 1.0  # a new cell leans towards keeping its state, so that early gradients reach further back


def gru(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Returns the next GRU state, `[batch, size]`.

    `from_input` and `from_hidden` are the projections of the input and of the previous output onto the gates,
    each `[batch, 3 * size]`.
    """
    reset, update, candidate = jnp.split(from_input, 3, 1)
    hidden_reset, hidden_update, hidden_candidate = jnp.split(from_hidden, 3, 1)
    update = nn.sigmoid(update + hidden_update + _FORGET_BIAS)
    return update * state + (1 - update) * jnp.tanh(
        candidate + nn.sigmoid(reset + hidden_reset) * hidden_candidate
    )


def lstm(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Returns the next LSTM state, `[batch, 2 * size]`: the output, and then the cell.

    The arguments are as for `gru`, with projections `[batch, 4 * size]`.
    """
    input_gate, forget_gate, candidate, output_gate = jnp.split(from_input + from_hidden, 4, 1)
    retained = nn.sigmoid(forget_gate + _FORGET_BIAS) * jnp.split(state, 2, 1)[1]
    cell = retained + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jnp.concatenate([nn.sigmoid(output_gate) * jnp.tanh(cell), cell], 1)


def mingru(from_input: jax.Array, from_hidden: jax.Array | None, state: jax.Array) -> jax.Array:
    """Returns the next MinGRU state (Feng et al. 2024), `[batch, size]`.

    Its gates read only `from_input`, `[batch, 2 * size]`, so no matrix product waits for an earlier step.
    """
    update, candidate = jnp.split(from_input, 2, 1)
    update = nn.sigmoid(update + _FORGET_BIAS)
    return update * state + (1 - update) * candidate


class Cell(NamedTuple):
    """A Cell is one kind of recurrent cell, with its widths in multiples of `memory.size`."""

    step: Callable[[jax.Array, Any, jax.Array], jax.Array]
    gates: int
    states: int
    reads_output: bool = True  # whether its gates read the previous output, through a kernel of their own


CELLS = {
    "gru": Cell(gru, gates=3, states=1),
    "lstm": Cell(lstm, gates=4, states=2),
    "mingru": Cell(mingru, gates=2, states=1, reads_output=False),
}


def state_size(config: MemoryConfig) -> int:
    """Returns the width of one network's recurrent state."""
    return CELLS[config.cell].states * config.size


class Memory(nn.Module):
    """A Memory is one recurrent layer. Its state is float32 whatever the precision of the products."""

    config: MemoryConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, x: jax.Array, state: jax.Array, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs `[rows, size]` and the last state. The arguments are as for `ActorCritic`."""
        (cell, gates, _, reads_output), size = CELLS[self.config.cell], self.config.size
        # The input's projection onto the gates is one large product for all steps, outside the loop.
        from_input = nn.Dense(gates * size, dtype=self.dtype, name="input")(x).astype(jnp.float32)
        if reads_output:
            kernel = self.param("kernel", nn.initializers.orthogonal(), (size, gates * size))
            kernel = kernel.astype(self.dtype)

        def advance(state: jax.Array, from_input: jax.Array) -> jax.Array:
            if not reads_output:
                return cell(from_input, None, state)
            output = state[:, :size].astype(self.dtype)
            return cell(from_input, jnp.matmul(output, kernel, preferred_element_type=jnp.float32), state)

        if ended is None:
            state = advance(state, from_input)
            return state[:, :size], state

        def step(state: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step_input, step_ended = inputs
            state = advance(state, step_input)
            return jnp.where(step_ended[:, None], 0.0, state), state[:, :size]

        state, outputs = jax.lax.scan(step, state, (from_input.reshape(*ended.shape, gates * size), ended))
        return outputs.reshape(ended.size, size), state
