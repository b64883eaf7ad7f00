"""This module holds GRU and LSTM memory, which runs over one step or over sequences."""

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


class _Cell(NamedTuple):
    """A _Cell is one kind of recurrent cell, with its widths in multiples of `memory.size`."""

    step: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    gates: int
    states: int


_CELLS = {"gru": _Cell(gru, gates=3, states=1), "lstm": _Cell(lstm, gates=4, states=2)}


def state_size(config: MemoryConfig) -> int:
    """Returns the width of one network's recurrent state."""
    return _CELLS[config.cell].states * config.size


class Memory(nn.Module):
    """A Memory is one GRU or LSTM layer. Its state is float32 whatever the precision of the products."""

    config: MemoryConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, x: jax.Array, state: jax.Array, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs `[rows, size]` and the last state. The arguments are as for `ActorCritic`."""
        (cell, gates, _), size = _CELLS[self.config.cell], self.config.size
        # The input's projection onto the gates is one large product for all steps, outside the loop.
        from_input = nn.Dense(gates * size, dtype=self.dtype, name="input")(x).astype(jnp.float32)
        kernel = self.param("kernel", nn.initializers.orthogonal(), (size, gates * size)).astype(self.dtype)

        def advance(state: jax.Array, from_input: jax.Array) -> jax.Array:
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
