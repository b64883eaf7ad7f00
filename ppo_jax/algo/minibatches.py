"""Cutting a rollout into tiles, and dealing tiles into minibatches.

A tile is `length` consecutive steps of `block` neighbouring agents; length is 1 without memory.
Agents are independent, so shuffling whole tiles mixes as well as shuffling rows, and reads memory
in long runs.
"""

from typing import NamedTuple

import jax

from ppo_jax.policy.distributions import Action
from ppo_jax.policy.features import Features


class Samples(NamedTuple):
    """What the loss reads. Arrays lead with `[steps, agents]`, or once tiled `[tiles, length, block]`."""

    features: Features
    mask: jax.Array | None
    memory: jax.Array  # before the step
    ended: jax.Array
    action: Action
    log_prob: jax.Array  # when the action was taken
    advantage: jax.Array  # not normalized
    target: jax.Array  # for the critic


class Minibatch(NamedTuple):
    tiles: jax.Array  # int32 [tiles in a minibatch]
    advantage_mean: jax.Array  # the loss uses (advantage - mean) * factor
    advantage_factor: jax.Array


def tile(samples: Samples, length: int, block: int) -> Samples:
    def cut(x: jax.Array) -> jax.Array:
        spans, blocks, rest = x.shape[0] // length, x.shape[1] // block, x.shape[2:]
        return (
            x.reshape(spans, length, blocks, block, *rest)
            .swapaxes(1, 2)
            .reshape(spans * blocks, length, block, *rest)
        )

    return jax.tree.map(cut, samples)


def deal(key: jax.Array, advantage: jax.Array, epochs: int, minibatches: int, normalize: bool) -> Minibatch:
    """Every minibatch of an iteration, `[epochs * minibatches, ...]`. An epoch uses each tile once.

    Args:
        advantage: `[tiles, length, block]`.
    """
    shuffles = jax.vmap(lambda key: jax.random.permutation(key, len(advantage)))(
        jax.random.split(key, epochs)
    )
    tiles = shuffles.reshape(epochs * minibatches, -1)
    dealt = advantage[tiles].reshape(len(tiles), -1)
    if normalize and dealt.shape[1] > 1:
        return Minibatch(tiles, dealt.mean(1), 1 / (dealt.std(1) + 1e-8))
    zeros = jax.numpy.zeros(len(tiles))
    return Minibatch(tiles, zeros, zeros + 1)


def gather(samples: Samples, tiles: jax.Array) -> Samples:
    """The chosen tiles side by side, `[length, batch, ...]`."""

    def pick(x: jax.Array) -> jax.Array:
        chosen = x.at[tiles].get(mode="promise_in_bounds")
        return chosen.swapaxes(0, 1).reshape(x.shape[1], len(tiles) * x.shape[2], *x.shape[3:])

    return jax.tree.map(pick, samples)


def as_rows(x: jax.Array) -> jax.Array:
    """`[steps, agents, ...]` as `[steps * agents, ...]`."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
