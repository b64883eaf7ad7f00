"""Keeps real observations from recent rollouts in the state.

A checkpoint carries them, so that its model can be verified and given statistics with no env at hand.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.multi_agent import STATE
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import Collectives

if TYPE_CHECKING:
    from ppo_jax.algo.trajectory import Trajectory

SLOTS = 16  # iterations; a single rollout can be a narrow slice of an episode, if all envs are in step
_MAX_ROWS = 128
_MAX_BYTES = 2**20
_GOLDEN = 2654435761  # 2**32 over the golden ratio: its multiples spread evenly, with no random numbers


class ObsSamples(NamedTuple):
    """A ring buffer of arrays `[SLOTS, rows, ...]`. Iteration i fills slot `i % SLOTS`."""

    observation: Observation
    memory: jax.Array
    next_obs: dict[str, jax.Array]  # one step later
    continued: jax.Array  # whether `next_obs` is of the same episode


def empty(observation: Observation, memory: jax.Array) -> ObsSamples:
    """Returns a buffer of zeros for agents with such arrays, `[agents, ...]`."""
    observation = _for_the_model(observation)
    row_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((observation, memory))) // len(memory)
    rows = min(max(_MAX_BYTES // (SLOTS * row_bytes), 1), _MAX_ROWS)
    one_step = ObsSamples(observation, memory, observation.obs, jnp.zeros(len(memory), bool))
    return jax.tree.map(lambda x: jnp.zeros((SLOTS, rows, *x.shape[1:]), x.dtype), one_step)


def _for_the_model(observation: Observation) -> Observation:
    return Observation({name: x for name, x in observation.obs.items() if name != STATE}, observation.mask)


def update(
    samples: ObsSamples, iteration: jax.Array, trajectory: "Trajectory", collectives: Collectives
) -> ObsSamples:
    """Replaces the oldest slot with rows from a rollout."""
    observation, ended = _for_the_model(trajectory.observation), trajectory.ended
    (steps, agents), rows = ended.shape, samples.continued.shape[1]
    hashed = (iteration * rows + jnp.arange(rows)).astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    step = (hashed / 2.0**32 * max(steps - 1, 1)).astype(jnp.int32) % max(steps - 1, 1)
    agent = ((hashed >> 4) % (agents * collectives.count)).astype(jnp.int32) - collectives.offset(agents)
    on_this_device, agent = (agent >= 0) & (agent < agents), agent % agents

    def pick(x: jax.Array, step: jax.Array = step) -> jax.Array:
        if collectives.count == 1:
            return x[step, agent]
        local_rows = jax.vmap(jnp.where, (0, 0, None))(on_this_device, x[step, agent], 0)
        return collectives.psum(local_rows).astype(x.dtype)

    next_step = jnp.minimum(step + 1, steps - 1)
    next_obs = jax.tree.map(lambda x: pick(x, next_step), observation.obs)
    slot = ObsSamples(
        jax.tree.map(pick, observation), pick(trajectory.memory), next_obs, ~pick(ended) & (next_step > step)
    )
    is_active = pick(trajectory.active)

    def without_absent_rows() -> ObsSamples:
        """Rows of active agents are repeated in place of the others."""
        active_rows = jnp.argsort(~is_active)[jnp.arange(rows) % jnp.maximum(is_active.sum(), 1)]
        is_usable = is_active.any() | (iteration == 0)
        return jax.tree.map(lambda new, old: jnp.where(is_usable, new[active_rows], old), slot, last_slot)

    last_slot = jax.tree.map(lambda x: x[(iteration - 1) % SLOTS], samples)
    slot = devices.rarely(~is_active.all(), without_absent_rows, slot)
    return jax.tree.map(lambda old, new: old.at[iteration % SLOTS].set(new), samples, slot)
