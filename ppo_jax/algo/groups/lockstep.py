"""Finds each agent's group in the rollout of an env in lockstep, where the members are its neighbours."""

import jax
import jax.numpy as jnp

from ppo_jax.algo.state import AgentState
from ppo_jax.algo.trajectory import GroupSteps, Members, Rollout, TruncationObs, where_rows


def group_steps(rollout: Rollout, agents: AgentState, default_groups: tuple[int, ...]) -> GroupSteps:
    """Returns the groups before and after each step. Each env is a scene.

    Args:
        agents: As the rollout left them.
        default_groups: Those of one env's agents, unless the env gives any.
    """
    trajectory, last = rollout.trajectory, agents.observation
    steps, columns = trajectory.reward.shape
    ends = trajectory.ended if trajectory.env_done is None else trajectory.env_done

    def one_step_later(x: jax.Array, final: jax.Array) -> jax.Array:
        return jnp.concatenate([x[1:], final[None]])

    if (group := trajectory.observation.group) is None or last.group is None:
        group = next_group = jnp.resize(jnp.array(default_groups), (steps, columns))
    else:
        next_group = jnp.where(ends, group, one_step_later(group, last.group))
    seen = TruncationObs(trajectory.observation.obs, trajectory.memory)
    next_seen = jax.vmap(where_rows)(
        trajectory.truncated,
        jax.tree.map(lambda x: x.repeat(steps // len(x), 0), rollout.truncation_obs),
        jax.tree.map(one_step_later, seen, TruncationObs(last.obs, agents.memory)),
    )
    assert last.active is not None
    goes_on = trajectory.truncated | one_step_later(trajectory.active, last.active) & ~ends
    before = Members(seen.obs, seen.memory, group, trajectory.active)
    after = Members(next_seen.obs, next_seen.memory, next_group, goes_on)
    before, after, action = jax.tree.map(
        lambda x: x.reshape(steps, columns // len(default_groups), len(default_groups), *x.shape[2:]),
        (before, after, trajectory.action),
    )
    return GroupSteps(before, after, action, trajectory.group_reward, ends)
