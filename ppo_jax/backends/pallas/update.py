"""Runs the epochs of an update with the kernels. `algo.epochs.run_epochs` is the definition."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ppo_jax.algo.epochs import UpdateState
from ppo_jax.backends.pallas.adam import STOPPED, TOTALS, PackedState, adam_step
from ppo_jax.backends.pallas.gradient import Gradient, Inputs
from ppo_jax.backends.pallas.layers import Packed
from ppo_jax.backends.pallas.muon import muon_step

_UNROLL = 32  # each trip of a loop takes a launch to count it


def run_epochs(
    gradient: Gradient,
    params: jax.Array,
    adam: optax.ScaleByAdamState,
    inputs: Inputs,
    stops_early: bool,
    with_muon: bool,
) -> UpdateState:
    """Takes a step on each minibatch in turn. The flat `params` and the moments are packed only once."""
    layout, updates = gradient.layout, len(inputs.minibatches.tiles)
    first_count, coefficients = jnp.reshape(adam.count, 1), inputs.coefficients
    muons = range(layout.weights_at[0], layout.weights_at[-1]) if with_muon else None

    def update(state: PackedState) -> PackedState:
        mean = gradient(state.params, inputs, state.totals)
        state, momentum = adam_step(
            state, mean, coefficients, first_count, stops_early, muons, gradient.interpret
        )
        if momentum is None:
            return state
        return state._replace(
            params=muon_step(layout, state.params, momentum, coefficients, gradient.interpret)
        )

    def continues(state: PackedState) -> jax.Array:
        return (state.totals[0] < updates) & (state.totals[STOPPED] == 0)

    mu, nu, packed = map(layout.pack, (adam.mu, adam.nu, params))
    start = PackedState(mu, nu, Packed.of(packed, gradient.tuning), jnp.zeros(TOTALS))
    if stops_early:
        end = lax.while_loop(continues, update, start)
    else:
        unroll = 1 if gradient.interpret else _UNROLL
        end = lax.fori_loop(0, updates, lambda _, state: update(state), start, unroll=unroll)
    steps = (end.totals[0] - end.totals[STOPPED]).astype(jnp.int32)
    count = adam.count + jnp.minimum(steps, jnp.iinfo(jnp.int32).max - adam.count)  # optax's stops there too
    adam = optax.ScaleByAdamState(count, layout.unpack(end.mu), layout.unpack(end.nu))
    return UpdateState(layout.unpack(end.params.exact), adam, end.totals[:STOPPED])
