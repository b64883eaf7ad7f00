"""Cuts a rollout into tiles, and shuffles the tiles into minibatches.

A tile is `length` consecutive steps of `block` neighbouring agents; length is 1 without memory.
Agents are independent, so shuffling whole tiles mixes as well as shuffling rows, and reads memory
in long runs. Each minibatch draws equally from fixed groups of neighbouring blocks. So no sample ever leaves
its device, and the minibatches are the same on any number of devices.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.config.batch_shape import group_width
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.preprocessing import Features
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives


class TrainBatch(NamedTuple):
    """An annotated rollout, as the losses read it.

    Its arrays lead with `[steps, agents]`, or once tiled with `[tiles, length, block]`.
    """

    features: Features
    mask: jax.Array | None
    memory: jax.Array  # before the step
    ended: jax.Array  # whether the memory is cleared after the step
    action: Action
    log_prob: jax.Array  # when the action was taken
    advantage: jax.Array  # not normalized
    target: jax.Array  # for the critic
    active: jax.Array  # false for an absent agent, and for a void step
    # Only auxiliary losses read these two. The compiled program leaves out what none of them reads.
    obs: Mapping[str, jax.Array] = {}  # raw, as the env gave them
    extras: Mapping[str, jax.Array] = {}  # from each `Annotator`


class Minibatch(NamedTuple):
    """Some tiles of a `TrainBatch`, with the statistics that normalize its advantages."""

    tiles: jax.Array  # int32 [tiles in a minibatch]
    advantage_mean: jax.Array  # the loss uses (advantage - mean) * factor
    advantage_factor: jax.Array
    active_factor: jax.Array  # one over the share of its rows that are active


def tile(batch: TrainBatch, length: int, block: int) -> TrainBatch:
    """Returns a batch `[steps, agents, ...]` as `[tiles, length, block, ...]`."""

    def cut(x: jax.Array) -> jax.Array:
        tiles_per_block, blocks, rest = x.shape[0] // length, x.shape[1] // block, x.shape[2:]
        return (
            x.reshape(tiles_per_block, length, blocks, block, *rest)
            .swapaxes(1, 2)
            .reshape(tiles_per_block * blocks, length, block, *rest)
        )

    return jax.tree.map(cut, batch)


def shuffle(
    key: jax.Array,
    tiled: TrainBatch,
    tiles_per_block: int,
    ppo: PPOConfig,
    collectives: Collectives = SINGLE_DEVICE,
) -> Minibatch:
    """Returns an iteration's minibatches, `[epochs * minibatches, ...]`. An epoch uses each tile once."""
    assert ppo.minibatches is not None
    width = group_width(tiles_per_block, ppo.minibatches)
    by_time = jnp.arange(len(tiled.advantage)).reshape(tiles_per_block, -1, width)
    groups = by_time.swapaxes(0, 1).reshape(-1, tiles_per_block * width)

    def shuffled(key: jax.Array, group: jax.Array) -> jax.Array:
        epochs = jax.random.permutation(key, jnp.tile(group, (ppo.epochs, 1)), axis=1, independent=True)
        return epochs.reshape(updates, -1)

    updates = ppo.epochs * ppo.minibatches
    tiles = jax.vmap(shuffled, out_axes=1)(collectives.keys(key, len(groups)), groups).reshape(updates, -1)
    advantage, active = jax.tree.map(lambda x: x[tiles].reshape(updates, -1), (tiled.advantage, tiled.active))
    mean, factor = jnp.zeros(updates), jnp.ones(updates)
    if ppo.normalize_advantage and advantage.shape[1] * collectives.count > 1:
        mean, variance = collectives.moments(advantage, active, axis=1)
        factor = 1 / (jnp.sqrt(variance) + 1e-8)
    share = jnp.maximum(collectives.pmean(active.sum(1) / active.shape[1]), 1e-9)
    return Minibatch(tiles, mean, factor, 1 / share)


def gather(batch: TrainBatch, tiles: jax.Array) -> TrainBatch:
    """Returns the chosen tiles side by side, `[length, batch, ...]`."""

    def pick(x: jax.Array) -> jax.Array:
        chosen = x.at[tiles].get(mode="promise_in_bounds")
        return chosen.swapaxes(0, 1).reshape(x.shape[1], len(tiles) * x.shape[2], *x.shape[3:])

    return jax.tree.map(pick, batch)


def as_rows(x: jax.Array) -> jax.Array:
    """Returns `[steps, agents, ...]` as `[steps * agents, ...]`."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
