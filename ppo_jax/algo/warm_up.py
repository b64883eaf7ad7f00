"""Eases a run that starts from trained weights into training, so that its first updates do not undo them.

A new optimizer's first steps have the full size for every weight, and a critic is wrong where the task has
changed. So the critic learns alone at first, and then the learning rate rises from near 0. The normalizer
moves no faster than the actor, which could not otherwise follow it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Policy, Weights

Statistics = dict[str, Moments]  # by leaf

_CRITIC_SHARE = 5  # one in so many of the warm-up's iterations is the critic's
_LEAST_PACE = 1e-3  # which holds old statistics still, and lets new inputs have their first ones
_LIFT = 1.0  # of a new choice's logit, in one iteration


class Pace(NamedTuple):
    """How much one iteration may change."""

    trains_actor: jax.Array
    rate: jax.Array  # the factor on the learning rate

    @classmethod
    def of(cls, iterations: int, policy: Policy, iteration: jax.Array) -> "Pace":
        """Returns that of an iteration, in a run that warms up for so many."""
        shares_layers = policy.config.shared or policy.config.module  # which the critic must not change alone
        critic_alone = 0 if shares_layers else iterations // _CRITIC_SHARE
        trains_actor = iteration >= critic_alone
        done = (iteration + 1 - critic_alone) / (iterations + 1 - critic_alone)
        return cls(trains_actor, jnp.where(trains_actor, jnp.minimum(jnp.square(done), 1), 1))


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

    def updated(
        self, moments: Mapping[str, Moments], update: Callable[[Statistics], Statistics], pace: Pace
    ) -> tuple["Growth", Statistics]:
        """Returns both after an `update`, whose samples count for as much as the actor's steps do."""
        weight = jnp.maximum(pace.trains_actor * pace.rate, _LEAST_PACE)
        moved = update({name: x._replace(count=self.counts[name] / weight) for name, x in moments.items()})
        counts = {name: x.count * weight for name, x in moved.items()}
        by_leaf = {name: x._replace(count=counts[name].max(initial=0)) for name, x in moved.items()}
        return self._replace(counts=counts), by_leaf

    def lifted(self, params: Params, is_learning: jax.Array) -> tuple["Growth", Params]:
        """Returns both after one iteration's lift of the new choices."""
        if "actor_head" not in params:  # a user's module, which cannot gain choices
            return self, params
        step, head = jnp.minimum(self.lift, _LIFT) * is_learning, params["actor_head"]
        params = params | {"actor_head": head | {"bias": head["bias"] + step}}
        return self._replace(lift=self.lift - step), params
