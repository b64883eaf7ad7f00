"""The recurrent cells, which run over one step or over sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import MemoryConfig
from ppo_jax.policy import sequences
from ppo_jax.policy.sequences import Gates
from ppo_jax.utils import devices

FORGET_BIAS = 1.0  # a new cell leans towards keeping its state, so that early gradients reach further back


def gru(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Returns the next GRU state, `[batch, size]`.

    `from_input` and `from_hidden` are the projections of the input and of the previous output onto the gates,
    each `[batch, 3 * size]`.
    """
    reset, update, candidate = jnp.split(from_input, 3, 1)
    hidden_reset, hidden_update, hidden_candidate = jnp.split(from_hidden, 3, 1)
    update = nn.sigmoid(update + hidden_update + FORGET_BIAS)
    return update * state + (1 - update) * jnp.tanh(
        candidate + nn.sigmoid(reset + hidden_reset) * hidden_candidate
    )


def lstm(from_input: jax.Array, from_hidden: jax.Array, state: jax.Array) -> jax.Array:
    """Returns the next LSTM state, `[batch, 2 * size]`: the output, and then the cell.

    The arguments are as for `gru`, with projections `[batch, 4 * size]`.
    """
    input_gate, forget_gate, candidate, output_gate = jnp.split(from_input + from_hidden, 4, 1)
    retained = nn.sigmoid(forget_gate + FORGET_BIAS) * jnp.split(state, 2, 1)[1]
    cell = retained + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jnp.concatenate([nn.sigmoid(output_gate) * jnp.tanh(cell), cell], 1)


def mingru(from_input: jax.Array, from_hidden: jax.Array | None, state: jax.Array) -> jax.Array:
    """Returns the next MinGRU state (Feng et al. 2024), `[batch, size]`.

    Its gates read only `from_input`, `[batch, 2 * size]`, so no matrix product waits for an earlier step.
    """
    update, candidate = jnp.split(from_input, 2, 1)
    update = nn.sigmoid(update + FORGET_BIAS)
    return update * state + (1 - update) * candidate


class Cell(NamedTuple):
    """One kind of recurrent cell, with its widths in multiples of `memory.size`."""

    step: sequences.Step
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
    """One recurrent layer. Its state is float32 whatever the precision of the products."""

    config: MemoryConfig
    dtype: Any

    @nn.compact
    def gates(self, x: jax.Array, ended: jax.Array | None) -> Gates:
        """Returns what the gates read. The input's part is one large product for all steps."""
        cell, size = CELLS[self.config.cell], self.config.size
        from_input = nn.Dense(cell.gates * size, dtype=self.dtype, name="input")(x).astype(jnp.float32)
        if ended is not None:
            from_input = from_input.reshape(*ended.shape, cell.gates * size)
        if not cell.reads_output:
            return Gates(from_input, None)
        kernel = self.param("kernel", nn.initializers.orthogonal(), (size, cell.gates * size))
        return Gates(from_input, kernel.astype(self.dtype))

    def __call__(
        self, x: jax.Array, state: jax.Array, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs `[rows, size]` and the last state. The arguments are as for `ActorCritic`."""
        step, size, gates = CELLS[self.config.cell].step, self.config.size, self.gates(x, ended)
        if ended is not None:
            return sequences.run(step, size, gates, state, ended)
        state = step(gates.from_input, gates.from_hidden(state), state)
        return state[:, :size], state


def remember(
    layers: Sequence[Memory],
    inputs: Sequence[jax.Array],
    states: Sequence[jax.Array],
    ended: jax.Array | None,
) -> list[tuple[jax.Array, jax.Array]]:
    """Calls each of a network's recurrent layers, and returns their results.

    Args:
        layers: They have one config.
        inputs: For each, `[rows, width]`.
        states: For each, `[batch, state size]`.
        ended: As for `ActorCritic`.
    """
    if not layers:
        return []
    config = layers[0].config
    if ended is None or not devices.is_gpu():
        return [layer(x, state, ended) for layer, x, state in zip(layers, inputs, states, strict=True)]

    def run(gates: Gates, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sequences.run_unrolled(CELLS[config.cell].step, config.size, gates, state, ended)

    # Stacked, the actor's and the critic's layers share each launch.
    gates = [layer.gates(x, ended) for layer, x in zip(layers, inputs, strict=True)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *gates)
    return list(zip(*jax.vmap(run)(stacked, jnp.stack(states)), strict=True))
