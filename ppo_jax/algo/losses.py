"""PPO's loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.hyper import Coefficients


class LossStats(NamedTuple):
    """Means over a minibatch."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


def ppo_loss(
    log_ratio: jax.Array, advantage: jax.Array, entropy: jax.Array, value_error: jax.Array, c: Coefficients
) -> tuple[jax.Array, LossStats]:
    """The clipped objective, the critic's squared error and the entropy bonus. All arrays are `[rows]`.

    Args:
        log_ratio: An action's log probability now, less that when it was taken.
        value_error: The critic's value, less its target.
    """
    ratio = jnp.exp(log_ratio)
    surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - c.clip, 1 + c.clip) * advantage)
    stats = LossStats(
        policy_loss=-surrogate.mean(),
        value_loss=jnp.square(value_error).mean(),
        entropy=entropy.mean(),
        approx_kl=(ratio - 1 - log_ratio).mean(),  # unbiased, and never negative
        clip_fraction=(jnp.abs(ratio - 1) > c.clip).mean(dtype=jnp.float32),
    )
    return stats.policy_loss + c.value_coef * stats.value_loss - c.entropy_coef * stats.entropy, stats
