"""The acting kernel, which turns raw observations into sampled actions in one launch."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, MultiBinary
from jax.experimental import pallas as pl
from jax.flatten_util import ravel_pytree

from ppo_jax import spaces
from ppo_jax.backends.pallas import distribution, triton
from ppo_jax.backends.pallas.forward import for_own_rows, forward_grid
from ppo_jax.backends.pallas.layers import Network, Packed
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.mlp import Mlp, widths
from ppo_jax.backends.pallas.ops import Ref, Slice, block_index, iota
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.policy import normalizer
from ppo_jax.policy.distributions import MASKED_LOGIT, Action, Noise
from ppo_jax.policy.policy import Policy, Weights


class ActingWeights(NamedTuple):
    """The actor and the observation normalizer, as the kernel reads them."""

    params: Any  # [1, layout.size]
    normalizer: Any  # [3, padded features]: each one's mean, its scale, and the limit that it is clipped to


class _Inputs(NamedTuple):
    """One step of all agents, `[agents, ...]`. What a policy has no use for is None."""

    raw: Any
    mask: Any
    gumbel: Any
    normal: Any


class _Outputs(NamedTuple):
    """What the kernel draws, `[agents, ...]`. A part that the action lacks is None."""

    discrete: Any
    continuous: Any
    log_prob: Any


def prepare(policy: Policy, layout: Layout, weights: Weights) -> ActingWeights:
    """Returns the weights for a layout of the actor's body."""
    columns = []
    for name in policy.actor_inputs:
        if (moments := weights.obs_moments.get(name)) is None:
            width = _width(policy, name)
            columns.append(jnp.tile(jnp.array([[0.0], [1.0], [math.inf]]), (1, width)))
            continue
        shape = policy.featurize.leaves[name].shape or ()  # the kernel has a column for each element
        moments = moments._replace(
            mean=jnp.broadcast_to(moments.mean, shape), var=jnp.broadcast_to(moments.var, shape)
        )
        limit = jnp.full_like(moments.mean, policy.featurize.limit)
        columns.append(jnp.stack([moments.mean, 1 / normalizer.std(moments), limit]).reshape(3, -1))
    columns *= policy.frame_stack
    columns.append(jnp.zeros((3, layout.widths[0] - widths(layout.last_body)[0])))
    return ActingWeights(layout.pack(ravel_pytree(weights.params)[0]), jnp.concatenate(columns, 1))


def _width(policy: Policy, name: str) -> int:
    """Returns the number of features that a leaf of the observation becomes."""
    leaf = policy.featurize.leaves[name]
    return (
        math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(spaces.choices(leaf)[0].sum())
    )


def act(
    layout: Layout,
    tuning: Tuning,
    interpret: bool,
    weights: ActingWeights,
    raw: jax.Array,
    mask: jax.Array | None,
    noise: Noise,
) -> tuple[Action, jax.Array]:
    """Returns an action for each agent, and its log probability.

    Args:
        raw: `[agents, features]`, the actor's features before they are normalized.
    """
    mlp, agents = layout.mlp, len(raw)

    def mlp_act(weights: ActingWeights, inputs: _Inputs, out: _Outputs) -> None:
        network = Network(Packed(weights.params), 0, layout, tuning, interpret)

        def one_pass(rows: Slice) -> None:
            def load(ref: Ref, columns: Slice) -> jax.Array:
                return triton.load(ref, block_index(rows, columns), interpret)

            def store(ref: Ref, columns: Slice, x: jax.Array) -> None:
                triton.store(ref, block_index(rows, columns), x, interpret)

            chunks = [
                _normalize(load(inputs.raw, part), weights.normalizer, part) for part in layout.slices[0]
            ]
            head, _ = network.forward(chunks)
            # These slices line an array of the logits' width, or of the means', up with the head's columns.
            logit_columns, mean_columns = (0, head.shape[1]), (-mlp.logits, head.shape[1])
            log_prob = jnp.zeros(head.shape, jnp.float32)
            if mlp.branches:
                logits = head
                if inputs.mask is not None:
                    logits = jnp.where(load(inputs.mask, logit_columns), head, MASKED_LOGIT)
                choices, chosen = _choose(mlp, logits + load(inputs.gumbel, logit_columns))
                store(out.discrete, logit_columns, choices)
                log_prob = jnp.where(chosen, distribution.log_softmax(mlp, logits), 0.0)
            if mlp.continuous:
                log_std = network.vector(layout.log_std_at, head.shape[1])
                action = head + jnp.exp(log_std) * load(inputs.normal, mean_columns)
                store(out.continuous, mean_columns, action)
                density = distribution.normal_log_density((action - head) * jnp.exp(-log_std), log_std)
                log_prob = jnp.where(distribution.is_mean(mlp, head.shape), density, log_prob)
            triton.store(out.log_prob, block_index(rows), log_prob.sum(1), interpret)

        for_own_rows(agents, tuning, one_pass)

    # A kernel takes no empty arrays.
    inputs = _Inputs(*(x if x is not None and x.size else None for x in (raw, mask, *noise)))
    shapes = _Outputs(
        jax.ShapeDtypeStruct((agents, len(mlp.branches)), jnp.int32) if mlp.branches else None,
        jax.ShapeDtypeStruct((agents, mlp.continuous), jnp.float32) if mlp.continuous else None,
        jax.ShapeDtypeStruct((agents,), jnp.float32),
    )
    (out,) = triton.launch(mlp_act, forward_grid(agents, tuning), [shapes], tuning, interpret)(
        weights, inputs
    )
    action = Action(
        out.discrete if mlp.branches else jnp.zeros((agents, 0), jnp.int32),
        out.continuous if mlp.continuous else jnp.zeros((agents, 0), jnp.float32),
    )
    return action, out.log_prob


def _normalize(raw: jax.Array, normalizer_ref: Ref, columns: Slice) -> jax.Array:
    mean, scale, limit = (normalizer_ref[i, pl.ds(*columns)][None] for i in range(3))
    x = (raw - mean) * scale
    return jnp.where(x > limit, limit, jnp.where(x < -limit, -limit, x))  # Triton's `clip` would hide a NaN


def _choose(mlp: Mlp, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the best choice of branch `i` in column `i`, and whether each logit's column was chosen.

    The first of equal scores wins. A NaN counts as the best, so that a choice is always within its branch.
    """
    column = iota(scores.shape, 1)
    is_worse = scores < distribution.by_branch(mlp, jnp.max, scores, -math.inf)
    choices, chosen = jnp.zeros(scores.shape, jnp.int32), column < 0
    for branch, (start, end) in enumerate(distribution.branch_bounds(mlp)):
        winner = jnp.where(is_worse | (column < start), end - 1, jnp.minimum(column, end - 1)).min(1)[:, None]
        choices, chosen = jnp.where(column == branch, winner - start, choices), chosen | (column == winner)
    return choices, chosen
