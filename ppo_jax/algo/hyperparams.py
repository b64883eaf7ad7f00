"""The settings that are traced, so that changing them needs no recompile, and schedules."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.config.schema import PPOConfig

_ADAPTIVE_KL = 0.01  # what the adaptive schedule aims for when there is no target_kl
_ADAPTIVE_STEP = 1.5
_ADAPTIVE_RANGE = (0.01, 10.0)
_FIRST_KL_LIMIT = 0.03  # of adaptive_linear, when there is no target_kl
_LOWEST_FACTOR = 0.1  # since some KL is from rounding and from the normalizers, which no rate lowers


class Hyperparams(NamedTuple):
    """The scalars of one behavior's `ppo` section. A limit that is off is infinite."""

    learning_rate: Any
    gamma: Any
    gae_lambda: Any
    clip: Any
    entropy_coef: Any
    value_coef: Any
    max_grad_norm: Any
    target_kl: Any
    noise_correlation: Any
    value_clip: Any = None  # this one is None when it is off, so that the program leaves it out

    @classmethod
    def of(cls, config: PPOConfig) -> "Hyperparams":
        values = (getattr(config, name) for name in cls._fields)
        scalars = cls(*(np.float32(math.inf if value is None else value) for value in values))
        return scalars._replace(value_clip=None) if config.value_clip is None else scalars


class BehaviorSettings(NamedTuple):
    """The traced settings of one behavior."""

    hyperparams: Hyperparams  # before any schedule
    iteration_budget: Any = None  # int32, the iterations for which it learns; None if it learns throughout
    aux: Mapping[str, Any] = {}  # the settings of each `AuxLoss`, by its name


class UpdateInputs(NamedTuple):
    """What one behavior's update reads beside its rollout."""

    settings: BehaviorSettings
    aux_data: Mapping[str, Any]  # the data of each `AuxLoss`, by its name
    iteration: jax.Array
    progress: jax.Array  # the share of the behavior's budget that is done, from 0 to 1


class TracedInputs(NamedTuple):
    """The arguments of the compiled program that stay the same throughout a run."""

    behaviors: dict[str, BehaviorSettings]
    env_params: Mapping[str, Any]
    total_iterations: Any  # int32
    log_every: Any  # int32, in iterations
    # If the batch size was changed during the run: the steps that counting iterations misses, in iterations.
    head_start: Any = np.float32(0)
    # By behavior, and then by `AuxLoss`. Runs that share a program share this, and differ in all the rest.
    aux_data: Mapping[str, Mapping[str, Any]] = {}

    def progress(self, iterations: jax.Array, iteration_budget: Any = None) -> jax.Array:
        """Returns the share of the run, or of a behavior's budget, that so many iterations are."""
        total = self.total_iterations if iteration_budget is None else iteration_budget
        return (iterations + self.head_start) / (total + self.head_start)

    def at(self, behavior: str, iteration: jax.Array) -> UpdateInputs:
        """Returns the inputs of one behavior's update in one iteration."""
        settings, aux_data = self.behaviors[behavior], self.aux_data.get(behavior, {})
        return UpdateInputs(
            settings, aux_data, iteration, self.progress(iteration, settings.iteration_budget)
        )


def scheduled(
    base: Hyperparams, config: PPOConfig, progress: jax.Array, rate_factor: jax.Array
) -> Hyperparams:
    """Returns the hyperparameters of one iteration. `rate_factor` counts under the adaptive schedules."""
    share = decay(config.learning_rate_schedule.removeprefix("adaptive_"), progress)
    return base._replace(
        learning_rate=base.learning_rate * (rate_factor * share if config.rate_follows_kl else share),
        clip=base.clip * decay(config.clip_schedule, progress),
        entropy_coef=base.entropy_coef * decay(config.entropy_schedule, progress),
    )


def next_rate_factor(
    schedule: str, rate_factor: jax.Array, kl: jax.Array, target_kl: jax.Array, progress: jax.Array
) -> jax.Array:
    """Returns the factor on the learning rate after an iteration whose update had this KL divergence."""
    if schedule == "adaptive":
        return adapt(rate_factor, kl, target_kl)
    if schedule == "adaptive_linear":
        limit = jnp.where(jnp.isfinite(target_kl), target_kl, _FIRST_KL_LIMIT) * (1 - progress)
        return hold_back(rate_factor, kl, limit)
    return rate_factor


def hold_back(rate_factor: jax.Array, kl: jax.Array, limit: jax.Array) -> jax.Array:
    """Lowers the factor while the KL is above its limit, and otherwise lets it return to 1.

    It never passes 1: once a task is solved the KL is low, and larger steps would only follow noise.
    """
    # The KL grows with the rate's square, so this goes half of the way.
    change = jnp.clip(limit / jnp.maximum(kl, 1e-9), 0.5, 2.0) ** 0.25
    return jnp.clip(rate_factor * change, _LOWEST_FACTOR, 1.0)


def adapt(rate_factor: jax.Array, kl: jax.Array, target_kl: jax.Array) -> jax.Array:
    """Lowers the learning rate after an iteration with twice the target KL, and raises it after half."""
    target = jnp.where(jnp.isfinite(target_kl), target_kl, _ADAPTIVE_KL)
    change = jnp.where(kl > 2 * target, 1 / _ADAPTIVE_STEP, jnp.where(kl < target / 2, _ADAPTIVE_STEP, 1.0))
    return jnp.clip(rate_factor * change, *_ADAPTIVE_RANGE)


def decay(schedule: str, progress: jax.Array) -> jax.Array:
    """Returns the factor on a scheduled setting once the share `progress` of the run is done."""
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return 0.5 + 0.5 * jnp.cos(jnp.pi * progress)
    return jnp.ones_like(progress)
