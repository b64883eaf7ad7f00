"""Behavioral cloning (BC), as an auxiliary loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.aux_losses import AuxLoss, AuxSchedule
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.config.schema import Config
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy, Weights

PRETRAIN_STEPS_PER_ITERATION = 250
# Demonstrations are often free of noise. A policy that matched that would leave PPO nothing to explore with.
_MIN_LOG_STD = -1.6


class Demos(NamedTuple):
    """Demonstrated episodes laid end to end, `[steps, ...]`."""

    obs: dict[str, Any]  # the leaves that the actor reads
    mask: Any
    action: Action
    ended: Any
    starts: Any  # int32: the steps at which a sequence may begin
    terminated: Any = None  # the ends that are not known to be truncations


class BCSchedule(NamedTuple):
    """The traced numbers of one behavior's `imitation` section."""

    warm_start: Any  # int32, the gradient steps on the BC loss alone
    coef: Any  # the weight of the BC loss beside PPO's, before it decays
    decay_iterations: Any


@dataclass(frozen=True)
class CloningLoss(AuxLoss):
    """The negative log likelihood of demonstrated actions.

    Its settings are a `BCSchedule`, and its data are `Demos`.

    Attributes:
        sequence_length: The steps over which a recurrent policy runs from zero memory; 1 for any other.
        sequences: In one batch.
        only: Whether every iteration pretrains, so that PPO never trains the actor.
    """

    name = "cloning"

    policy: Policy
    sequence_length: int
    sequences: int
    only: bool

    def __call__(self, weights: Weights, batch: TrainBatch, data: Demos, key: jax.Array) -> jax.Array:
        """Returns the loss on a random batch of demonstrations. PPO's `batch` is not used."""
        policy = self.policy
        starts = data.starts[jax.random.randint(key, (self.sequences,), 0, len(data.starts))]
        rows = ((starts + jnp.arange(self.sequence_length)[:, None]) % len(data.ended)).ravel()
        obs, mask, action, ended = jax.tree.map(
            lambda x: x[rows], (data.obs, data.mask, data.action, data.ended)
        )
        obs = policy.featurize.blank_obs(len(rows), obs)  # demonstrations may lack the critic's leaves
        if policy.stack:
            stacked_rows = _latest_rows(rows, data.ended, policy.stack.count)
            frames = {name: x[stacked_rows] for name, x in data.obs.items()}
            features = policy.stack.features(weights.obs_moments, obs, frames)
        else:
            features = policy.featurize(weights.obs_moments, obs)
        memory = policy.initial_memory(self.sequences)
        outputs = policy.forward(weights.params, features, memory, ended.reshape(self.sequence_length, -1))
        floored = outputs._replace(log_std=jnp.maximum(outputs.log_std, _MIN_LOG_STD))
        loss = -policy.distribution(floored, mask).log_prob(action).mean()
        if policy.config.state_dependent_std:
            # Below the floor the likelihood has no gradient, and other states would drag this one lower.
            loss += jnp.square(floored.log_std - outputs.log_std).sum(1).mean()
        return loss

    def traced_settings(self, config: Config, behavior: str) -> BCSchedule:
        assert config.env.num_envs and config.ppo.rollout_steps
        settings, total_steps = config.imitation_for(behavior), config.behavior(behavior).total_steps
        decay_steps = settings.decay_steps or (total_steps or config.total_steps) / 2
        decay_iterations = decay_steps / (config.env.num_envs * config.ppo.rollout_steps)
        return BCSchedule(
            np.int32(settings.warm_start), np.float32(settings.coef), np.float32(decay_iterations)
        )

    def schedule(self, settings: BCSchedule, iteration: jax.Array) -> AuxSchedule:
        """Spreads the warm start over the first iterations. After it, the weight falls linearly to 0."""
        full_iterations, remainder = jnp.divmod(settings.warm_start, PRETRAIN_STEPS_PER_ITERATION)
        pretrain_steps = jnp.select(
            [self.only | (iteration < full_iterations), iteration == full_iterations],
            [PRETRAIN_STEPS_PER_ITERATION, remainder],
        )
        decayed = settings.coef * jnp.maximum(1 - iteration / settings.decay_iterations, 0.0)
        return AuxSchedule(jnp.where(pretrain_steps > 0, 1.0, decayed), pretrain_steps)

    def init_weights(self, weights: Weights, data: Demos) -> Weights:
        """Starts the normalizer from the demonstrations, which may go where a new policy never does."""
        fitted = self.policy.featurize.update_moments(weights.obs_moments, data.obs)
        return weights._replace(obs_moments=fitted)


def _latest_rows(rows: jax.Array, ended: jax.Array, count: int) -> jax.Array:
    """Returns the `count` steps up to each of `rows`, `[rows, count]`. An episode's first is repeated."""
    columns = [rows]
    for _ in range(count - 1):
        previous = (columns[0] - 1) % len(ended)
        columns.insert(0, jnp.where(ended[previous], columns[0], previous))
    return jnp.stack(columns, 1)
