"""Real observations from recent rollouts. A checkpoint carries them, so that exporting needs no env."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.envs.behaviors import Observation
from ppo_jax.utils.collectives import Collectives

SLOTS = 16  # iterations; a single rollout can be a narrow slice of an episode, if all envs are in step
_MAX_ROWS = 128
_MAX_BYTES = 2**20
_GOLDEN = 2654435761  # 2**32 over the golden ratio: its multiples spread evenly, with no random numbers


class ObsSamples(NamedTuple):
    """Arrays `[SLOTS, rows, ...]`. Iteration i fills slot `i % SLOTS`."""

    observation: Observation
    memory: jax.Array
    next_obs: dict[str, jax.Array]  # one step later
    continued: jax.Array  # whether `next_obs` is of the same episode


def empty(observation: Observation, memory: jax.Array) -> ObsSamples:
    """For agents that look like these, `[agents, ...]`."""
    row_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((observation, memory))) // len(memory)
    rows = min(max(_MAX_BYTES // (SLOTS * row_bytes), 1), _MAX_ROWS)
    like = ObsSamples(
        observation._replace(active=None), memory, observation.obs, jnp.zeros(len(memory), bool)
    )
    return jax.tree.map(lambda x: jnp.zeros((SLOTS, rows, *x.shape[1:]), x.dtype), like)


def update(
    witness: ObsSamples,
    iteration: jax.Array,
    observation: Observation,
    memory: jax.Array,
    ended: jax.Array,
    collectives: Collectives,
) -> ObsSamples:
    """Replaces the oldest slot with rows from a rollout, `[steps, agents, ...]`."""
    steps, agents = ended.shape
    rows, active, observation = (
        witness.continued.shape[1],
        observation.active,
        observation._replace(active=None),
    )
    spread = (iteration * rows + jnp.arange(rows)).astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    step = (spread / 2.0**32 * max(steps - 1, 1)).astype(jnp.int32) % max(steps - 1, 1)
    agent = ((spread >> 4) % (agents * collectives.count)).astype(jnp.int32) - collectives.offset(agents)
    is_here, agent = (agent >= 0) & (agent < agents), agent % agents

    def pick(x: jax.Array, step: jax.Array = step) -> jax.Array:
        if collectives.count == 1:
            return x[step, agent]
        own = jax.vmap(jnp.where, (0, 0, None))(is_here, x[step, agent], 0)
        return collectives.psum(own).astype(x.dtype)

    later = jnp.minimum(step + 1, steps - 1)
    next_obs = jax.tree.map(lambda x: pick(x, later), observation.obs)
    picked = ObsSamples(
        jax.tree.map(pick, observation), pick(memory), next_obs, ~pick(ended) & (later > step)
    )
    if active is not None:  # those who were in play stand in for those who were not
        present = pick(active)
        order = jnp.argsort(~present)[jnp.arange(rows) % jnp.maximum(present.sum(), 1)]
        before = jax.tree.map(lambda x: x[(iteration - 1) % SLOTS], witness)
        is_usable = present.any() | (iteration == 0)
        picked = jax.tree.map(lambda new, old: jnp.where(is_usable, new[order], old), picked, before)
    return jax.tree.map(lambda old, new: old.at[iteration % SLOTS].set(new), witness, picked)
