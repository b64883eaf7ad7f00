"""Eases a run that starts from trained weights into training, so that its first updates do not undo them.

A new optimizer's first steps have the full size for every weight, and a critic is wrong where the task has
changed. So the critic learns alone at first, and then the learning rate rises from near 0.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Policy, Weights

_CRITIC_SHARE = 5  # one in so many of the warm-up's iterations is the critic's
_LIFT = 1.0  # of a new choice's logit, in one iteration


class Growth(NamedTuple):
    """Tells what is new in a policy that was carried over. The field names are checkpoint keys."""

    # By leaf, the samples in each mean. A new input has fewer than its leaf, and so adapts as quickly as at
    # the start of a run, while the old ones hold still.
    counts: dict[str, jax.Array]
    # `[head size]`, what is still to be added to each logit. A new choice starts out of reach, so that the
    # policy acts as it did, and is then lifted until it gets explored.
    lift: jax.Array

    @classmethod
    def none(cls, policy: Policy, weights: Weights) -> "Growth":
        counts = {name: jnp.full(x.mean.shape, x.count) for name, x in weights.obs_moments.items()}
        return cls(counts, jnp.zeros(policy.actions.head_size))

    def with_own_counts(self, moments: Mapping[str, Moments]) -> dict[str, Moments]:
        """Returns moments to update, with a count for each mean."""
        return {name: x._replace(count=self.counts[name]) for name, x in moments.items()}

    def counted(self, updated: Mapping[str, Moments]) -> tuple["Growth", dict[str, Moments]]:
        """Takes the counts back out of those moments, once they are updated."""
        growth = self._replace(counts={name: x.count for name, x in updated.items()})
        return growth, {name: x._replace(count=x.count.max(initial=0)) for name, x in updated.items()}

    def lifted(self, params: Params, is_learning: jax.Array) -> tuple["Growth", Params]:
        """Returns both after one iteration's lift of the new choices."""
        if "actor_head" not in params:  # a user's module, which cannot gain choices
            return self, params
        step, head = jnp.minimum(self.lift, _LIFT) * is_learning, params["actor_head"]
        params = params | {"actor_head": head | {"bias": head["bias"] + step}}
        return self._replace(lift=self.lift - step), params


def schedule(iterations: int, policy: Policy, iteration: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether the actor learns in an iteration, and the factor on the learning rate."""
    shares_layers = policy.config.shared or policy.config.module  # which the critic must not change alone
    critic_alone = 0 if shares_layers else iterations // _CRITIC_SHARE
    trains_actor = iteration >= critic_alone
    done = (iteration + 1 - critic_alone) / (iterations + 1 - critic_alone)
    return trains_actor, jnp.where(trains_actor, jnp.minimum(jnp.square(done), 1), 1)
