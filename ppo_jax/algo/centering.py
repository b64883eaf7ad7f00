"""Starts the critic at the level that the first rollouts imply, and not at 0.

Where every reward is negative, a critic that starts at 0 rates each state that it has not seen above those
that it has. That draws the policy away from a dense reward, such as the distance to a goal. With a plain cost
for each step or action the same pull is what finds the goal, so there the critic is left alone.
"""

import jax
import jax.numpy as jnp

from ppo_jax.algo.trajectory import Trajectory
from ppo_jax.policy.policy import Params
from ppo_jax.utils.collectives import Collectives

ITERATIONS = 32  # by then the reward scale has settled, and the critic keeps up by itself
_LONGEST_HORIZON = 1e4  # with no discount and no ending, no level is right


def value_offset(
    trajectory: Trajectory, td_error: jax.Array, gamma: jax.Array, collectives: Collectives
) -> jax.Array:
    """Returns what to add to every value for a mean TD error of 0, or 0 unless the reward is dense.

    A reward is dense if it follows the state: its correlation from one step to the next is above a half.

    Args:
        td_error: `[steps, agents]`, as the trajectory's arrays.
    """
    reward, active = trajectory.reward, trajectory.active
    before = jnp.concatenate([reward[:1], reward[:-1]])
    is_pair = jnp.pad(active[1:] & active[:-1] & ~trajectory.ended[:-1], ((1, 0), (0, 0)))
    # An offset of 1 lowers the TD error by this much.
    slope = jnp.where(trajectory.terminated, 1.0, jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON))
    # Measured from one of the rewards, equal ones have a variance of exactly 0.
    deviation = reward - collectives.pmax(jnp.where(active, reward, -jnp.inf).max())
    of_pairs = (jnp.ones(()), deviation, jnp.square(deviation), jnp.square(reward - before))
    terms = [(active, td_error), (active, slope), *((is_pair, x) for x in of_pairs)]
    sums = jnp.stack([jnp.where(counted, x, 0.0) for counted, x in terms]).sum((1, 2))
    errors, slopes, pairs, deviations, squares, changes = collectives.psum(sums)
    is_dense = changes < squares - jnp.square(deviations) / jnp.maximum(pairs, 1)
    return jnp.where(is_dense, errors / slopes, 0.0)


def with_offset(params: Params, offset: jax.Array) -> Params:
    """Returns the parameters of a built-in network whose values are all higher by `offset`."""
    head = params["critic_head"]
    return params | {"critic_head": head | {"bias": head["bias"] + offset}}
