"""Behavioral cloning: another loss for the learner's optimizer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.policy import normalizer
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy, Weights

UPDATES_PER_ITERATION = 250  # while cloning alone
# Demonstrations are often free of noise. A policy that matched that would leave PPO nothing to explore with.
_LEAST_LOG_STD = -1.6


class Demos(NamedTuple):
    """Episodes end to end, `[steps, ...]`."""

    obs: dict[str, Any]  # the leaves that the actor reads
    mask: Any
    action: Action
    ended: Any
    starts: Any  # int32 [windows]: where a window may begin


class Guidance(NamedTuple):
    """One behavior's traced settings."""

    warm_start: Any  # int32, updates
    coef: Any
    decay_iterations: Any


class Dose(NamedTuple):
    """Of one iteration."""

    demos: Demos
    updates: jax.Array  # of cloning alone. While there are any, PPO trains only the critic.
    coef: jax.Array  # beside PPO's loss


@dataclass(frozen=True)
class Cloning:
    policy: Policy
    length: int  # of a window, over which the memory runs from zero
    windows: int  # in a batch
    only: bool

    def dose(self, demos: Demos, guidance: Guidance, iteration: jax.Array) -> Dose:
        full, rest = jnp.divmod(guidance.warm_start, UPDATES_PER_ITERATION)
        updates = jnp.select(
            [self.only | (iteration < full), iteration == full], [UPDATES_PER_ITERATION, rest]
        )
        decayed = guidance.coef * jnp.maximum(1 - iteration / guidance.decay_iterations, 0.0)
        return Dose(demos, updates, jnp.where(updates > 0, 1.0, decayed))

    def primed(self, weights: Weights, demos: Demos) -> Weights:
        """With a normalizer that knows the demonstrations, which may go where a new policy never does."""
        known = {
            name: normalizer.update(moments, demos.obs[name].astype(jnp.float32))
            for name, moments in weights.obs_moments.items()
            if name in demos.obs
        }
        return weights._replace(obs_moments=weights.obs_moments | known)

    def loss(self, weights: Weights, demos: Demos, key: jax.Array) -> jax.Array:
        """The negative log likelihood of the actions in a random batch."""
        policy = self.policy
        starts = demos.starts[jax.random.randint(key, (self.windows,), 0, len(demos.starts))]
        rows = ((starts + jnp.arange(self.length)[:, None]) % len(demos.ended)).ravel()
        obs, mask, action, ended = jax.tree.map(lambda x: x[rows], demos[:4])
        for name, leaf in policy.featurize.leaves.items():
            obs.setdefault(name, jnp.zeros((len(rows), *(leaf.shape or ())), spaces.dtype_of(leaf)))
        features, memory = policy.featurize(weights.obs_moments, obs), policy.no_memory(self.windows)
        outputs = policy.forward(weights.params, features, memory, ended.reshape(self.length, -1))
        outputs = outputs._replace(log_std=jnp.maximum(outputs.log_std, _LEAST_LOG_STD))
        return -policy.distribution(outputs, mask).log_prob(action).mean()
