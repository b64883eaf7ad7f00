"""The baseline that is subtracted from GAIL's reward, so that episodes end as the demonstrations do.

An episode's end is worth 0, so a reward that is always positive pays an agent to put off any end, the goal
included. Subtracting a baseline from each step is the same as paying that much for ever after the end, which
is the absorbing state of Kostrikov et al. 2019. Here its reward is not learned, but follows from the lengths
of episodes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.trajectory import Rollout
from ppo_jax.utils.collectives import Collectives

_EPISODES_PER_AGENT = 4  # in the totals. With fewer, envs that end in step would make the mean length swing.


class RecentEpisodes(NamedTuple):
    """Totals over the policy's latest episodes, in which older ones fade. The names are checkpoint keys."""

    episodes: jax.Array
    steps: jax.Array
    terminations: jax.Array
    last_reward: jax.Array  # the env's, at the steps that terminated
    step_reward: jax.Array  # the env's, at all other steps


def first_episodes(agents: int) -> RecentEpisodes:
    """Returns the totals at the start of a run, when each agent has begun an episode."""
    return RecentEpisodes(jnp.float32(agents), *(jnp.zeros(()) for _ in range(4)))


def add_rollout(
    recent: RecentEpisodes, rollout: Rollout, active: jax.Array, collectives: Collectives
) -> RecentEpisodes:
    """Returns the totals with a rollout's `active` steps, `[steps, agents]`."""
    reward, terminated = rollout.trajectory.reward, rollout.trajectory.terminated & active
    parts = rollout.trajectory.ended, active, terminated, reward * terminated, reward * ~terminated
    new = RecentEpisodes(*collectives.psum([jnp.where(active, x, 0.0).sum() for x in parts]))
    if rollout.episodes:  # a game's trajectory is also truncated where a column ends
        new = new._replace(episodes=rollout.episodes.ended[0])
    elif rollout.played:  # and so is that of a turn-based env
        new = new._replace(episodes=collectives.psum(rollout.played.ended.sum(dtype=jnp.float32)))
    totals = jax.tree.map(jnp.add, recent, new)
    kept = jnp.minimum(_EPISODES_PER_AGENT * active.shape[1] * collectives.count / totals.episodes, 1)
    return jax.tree.map(lambda x: kept * x, totals)


def baseline(
    mean: jax.Array,
    highest: jax.Array,
    recent: RecentEpisodes,
    demonstrated_ends: jax.Array,
    env_strength: float,
    gamma: jax.Array,
) -> jax.Array:
    """Returns the mean reward, times the length of the policy's episodes over that of the demonstrated ones.

    So time pays while the policy's are shorter, and costs once they are longer. If no demonstration
    terminates, the baseline is 0, and every step pays more than an end. For a policy that does not finish, it
    rises until no step pays more than an end, unless the env's own reward is for surviving.

    Args:
        mean, highest: Of GAIL's reward in a rollout.
        demonstrated_ends: The share of the demonstrated steps that terminate their episode.
    """
    per_step = recent.step_reward / jnp.maximum(recent.steps - recent.terminations, 1)
    per_end = recent.last_reward / jnp.maximum(recent.terminations, 1e-6)
    pays_to_survive = env_strength * (per_step - (1 - gamma) * per_end) > 0
    length_ratio = recent.steps / recent.episodes * demonstrated_ends
    return jnp.minimum(mean * length_ratio, jnp.where(pays_to_survive, mean, highest))
