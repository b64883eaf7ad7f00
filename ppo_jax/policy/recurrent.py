"""GRU and LSTM memory, over one step or over sequences."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import MemoryConfig

_KEEP_BIAS = 1.0  # a new cell leans towards keeping its state, so that early gradients reach further back


def gru(from_input: jax.Array, from_output: jax.Array, state: jax.Array) -> jax.Array:
    """The next state `[batch, size]`, from the two shares of the gates, each `[batch, 3 * size]`."""
    reset, keep, new = jnp.split(from_input, 3, 1)
    own_reset, own_keep, own_new = jnp.split(from_output, 3, 1)
    keep = nn.sigmoid(keep + own_keep + _KEEP_BIAS)
    return keep * state + (1 - keep) * jnp.tanh(new + nn.sigmoid(reset + own_reset) * own_new)


def lstm(from_input: jax.Array, from_output: jax.Array, state: jax.Array) -> jax.Array:
    """Likewise, with gates `[batch, 4 * size]`. The state is the output and then the cell."""
    write, keep, new, read = jnp.split(from_input + from_output, 4, 1)
    cell = nn.sigmoid(keep + _KEEP_BIAS) * jnp.split(state, 2, 1)[1] + nn.sigmoid(write) * jnp.tanh(new)
    return jnp.concatenate([nn.sigmoid(read) * jnp.tanh(cell), cell], 1)


_CELLS = {"gru": (gru, 3, 1), "lstm": (lstm, 4, 2)}  # the step, its gates, and its state in units of size


def state_size(config: MemoryConfig) -> int:
    return _CELLS[config.cell][2] * config.size


class Memory(nn.Module):
    """The state is float32 whatever the precision of the products."""

    config: MemoryConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, x: jax.Array, state: jax.Array, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs `[rows, size]` and the last state. The arguments are as for `ActorCritic`."""
        (cell, gates, _), size = _CELLS[self.config.cell], self.config.size
        # The input's share of the gates is one large product for all steps, outside the loop.
        from_input = nn.Dense(gates * size, dtype=self.dtype, name="input")(x).astype(jnp.float32)
        kernel = self.param("kernel", nn.initializers.orthogonal(), (size, gates * size)).astype(self.dtype)

        def advance(state: jax.Array, from_input: jax.Array) -> jax.Array:
            output = state[:, :size].astype(self.dtype)
            return cell(from_input, jnp.matmul(output, kernel, preferred_element_type=jnp.float32), state)

        if ended is None:
            state = advance(state, from_input)
            return state[:, :size], state

        def step(state: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            state = advance(state, inputs[0])
            return jnp.where(inputs[1][:, None], 0.0, state), state[:, :size]

        state, outputs = jax.lax.scan(step, state, (from_input.reshape(*ended.shape, gates * size), ended))
        return outputs.reshape(ended.size, size), state
