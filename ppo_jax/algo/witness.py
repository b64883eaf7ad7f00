"""Real observations from recent rollouts. A checkpoint carries them, so that exporting needs no env."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.envs.vector import Observation

SLOTS = 16  # iterations; a single rollout can be a narrow slice of an episode, if all envs are in step
_MAX_ROWS = 128
_MAX_BYTES = 2**20
_GOLDEN = 2654435761  # 2**32 over the golden ratio: its multiples spread evenly, with no random numbers


class Witness(NamedTuple):
    """Arrays `[SLOTS, rows, ...]`. Iteration i fills slot `i % SLOTS`."""

    seen: Observation
    memory: jax.Array
    next_obs: dict[str, jax.Array]  # one step later
    continued: jax.Array  # whether `next_obs` is of the same episode


def empty(seen: Observation, memory: jax.Array) -> Witness:
    """For agents that look like these, `[agents, ...]`."""
    row_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((seen, memory))) // len(memory)
    rows = min(max(_MAX_BYTES // (SLOTS * row_bytes), 1), _MAX_ROWS)
    like = Witness(seen, memory, seen.obs, jnp.zeros(len(memory), bool))
    return jax.tree.map(lambda x: jnp.zeros((SLOTS, rows, *x.shape[1:]), x.dtype), like)


def note(
    witness: Witness, iteration: jax.Array, seen: Observation, memory: jax.Array, ended: jax.Array
) -> Witness:
    """Replaces the oldest slot with rows from a rollout, `[steps, agents, ...]`."""
    steps, agents = ended.shape
    rows = witness.continued.shape[1]
    spread = (iteration * rows + jnp.arange(rows)).astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    step = (spread / 2.0**32 * max(steps - 1, 1)).astype(jnp.int32) % max(steps - 1, 1)
    agent = ((spread >> 4) % agents).astype(jnp.int32)
    later = jnp.minimum(step + 1, steps - 1)
    seen_now, memory_now = jax.tree.map(lambda x: x[step, agent], (seen, memory))
    next_obs = jax.tree.map(lambda x: x[later, agent], seen.obs)
    picked = Witness(seen_now, memory_now, next_obs, ~ended[step, agent] & (later > step))
    return jax.tree.map(lambda old, new: old.at[iteration % SLOTS].set(new), witness, picked)
