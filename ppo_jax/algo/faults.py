"""Finding the first quantity of an iteration that is NaN or infinite."""

import jax
import jax.numpy as jnp

from ppo_jax.algo.rollout import Rollout
from ppo_jax.algo.state import AgentState
from ppo_jax.policy.policy import Weights
from ppo_jax.shards import Shards

# A fault's code is its place here, in the order in which one poisons the next.
QUANTITIES = (None, "observations", "actions", "rewards", "normalizer statistics", "gradients", "parameters")


def _bad_rows(tree: object) -> jax.Array:
    """For leaves `[steps, ...]`, whether each step holds a value that is not finite."""
    return jnp.stack([~jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(tree)]).any(0)


def _bad(tree: object) -> jax.Array:
    return ~jnp.isfinite(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])).all()


def first_fault(
    rollout: Rollout, agents: AgentState, grad_norm: jax.Array, weights: Weights, shards: Shards
) -> jax.Array:
    """An index into `QUANTITIES`, 0 if all is well."""
    steps = rollout.steps
    in_play = jnp.stack(
        [_bad_rows(steps.seen.obs), _bad_rows(steps.log_prob), _bad_rows(steps.reward)], 1
    ).ravel()
    flags: list[tuple[jax.Array, jax.Array | int]] = [
        (in_play.any(), 1 + in_play.argmax() % 3),
        (_bad((agents.seen.obs, rollout.finals.obs)), 1),
        (_bad((weights.obs_moments, weights.return_moments)), 4),
        (_bad(grad_norm), 5),
        (_bad(weights.params), 6),
    ]
    none = len(QUANTITIES)
    return -shards.largest(-jnp.select([flag for flag, _ in flags], [code for _, code in flags], none)) % none
