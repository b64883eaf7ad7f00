"""The settings that are traced, so that changing them needs no recompile, and their schedules."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.imitation import Demos, Guidance
from ppo_jax.config.schema import PPOConfig

_ADAPTIVE_KL = 0.01  # what the adaptive schedule aims for when there is no target_kl
_ADAPTIVE_STEP = 1.5
_ADAPTIVE_RANGE = (0.01, 10.0)


class Hyperparams(NamedTuple):
    """One behavior's scalars. A limit that is off is infinite."""

    learning_rate: Any
    gamma: Any
    gae_lambda: Any
    clip: Any
    entropy_coef: Any
    value_coef: Any
    max_grad_norm: Any
    target_kl: Any
    noise_correlation: Any

    @classmethod
    def of(cls, ppo: PPOConfig) -> "Hyperparams":
        values = (getattr(ppo, name) for name in cls._fields)
        return cls(*(np.float32(math.inf if value is None else value) for value in values))


class TracedInputs(NamedTuple):
    behaviors: dict[str, Hyperparams]
    env_params: Mapping[str, Any]
    total_iterations: Any  # int32
    log_every: Any  # int32, in iterations
    # If the batch size was changed on the way: the steps that counting iterations misses, in iterations.
    head_start: Any = np.float32(0)
    # Only the behaviors that have them are in these three.
    budgets: Mapping[str, Any] = {}  # int32, the iterations for which it learns
    guidance: Mapping[str, Guidance] = {}
    demos: Mapping[str, Demos] = {}

    def progress(self, iterations: jax.Array, behavior: str = "") -> jax.Array:
        """The share of the run, or of a behavior's own budget, that so many iterations are."""
        return (iterations + self.head_start) / (
            self.budgets.get(behavior, self.total_iterations) + self.head_start
        )


def decay(schedule: str, progress: jax.Array) -> jax.Array:
    """The factor on a scheduled setting once the share `progress` of the run is done."""
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return 0.5 + 0.5 * jnp.cos(jnp.pi * progress)
    return jnp.ones_like(progress)


def scheduled(base: Hyperparams, ppo: PPOConfig, progress: jax.Array, rate_factor: jax.Array) -> Hyperparams:
    """The coefficients for one iteration."""
    adaptive = ppo.learning_rate_schedule == "adaptive"
    return base._replace(
        learning_rate=base.learning_rate
        * (rate_factor if adaptive else decay(ppo.learning_rate_schedule, progress)),
        clip=base.clip * decay(ppo.clip_schedule, progress),
        entropy_coef=base.entropy_coef * decay(ppo.entropy_schedule, progress),
    )


def adapt(rate_factor: jax.Array, kl: jax.Array, target_kl: jax.Array) -> jax.Array:
    """Lowers the learning rate after an iteration with twice the target KL, and raises it after half."""
    target = jnp.where(jnp.isfinite(target_kl), target_kl, _ADAPTIVE_KL)
    change = jnp.where(kl > 2 * target, 1 / _ADAPTIVE_STEP, jnp.where(kl < target / 2, _ADAPTIVE_STEP, 1.0))
    return jnp.clip(rate_factor * change, *_ADAPTIVE_RANGE)
