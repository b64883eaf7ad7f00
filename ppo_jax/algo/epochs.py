"""This module runs the epochs of an update: an Adam step on the clipped gradient of each minibatch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch

ADAM_B1, ADAM_B2, ADAM_EPS = 0.9, 0.999, 1e-5
ADAM = optax.scale_by_adam(ADAM_B1, ADAM_B2, ADAM_EPS)
KL_MARGIN = 1.5  # an update stops at this multiple of target_kl, as in Stable-Baselines3
STAT_NAMES = (*LossStats._fields, "grad_norm")


class UpdateState(NamedTuple):
    """An UpdateState is what one minibatch hands to the next."""

    params: jax.Array  # flat, so that clipping and Adam are a few operations for any network
    adam: optax.ScaleByAdamState
    totals: jax.Array  # the number of minibatches seen, and then their sum of each of STAT_NAMES

    @classmethod
    def start(cls, params: jax.Array, adam: optax.ScaleByAdamState) -> "UpdateState":
        return cls(params, adam, jnp.zeros(1 + len(STAT_NAMES)))

    def mean_stats(self) -> dict[str, jax.Array]:
        return dict(zip(STAT_NAMES, self.totals[1:] / self.totals[0], strict=True))


FlatGradFn = Callable[[UpdateState, Minibatch], tuple[jax.Array, LossStats]]


def adam_step(state: UpdateState, gradient: jax.Array, hp: Hyperparams) -> tuple[UpdateState, jax.Array]:
    """Returns the state after one step, and the gradient's norm before clipping."""
    norm = jnp.linalg.norm(gradient)
    direction, adam = ADAM.update(gradient * jnp.minimum(1.0, hp.max_grad_norm / norm), state.adam)
    return state._replace(params=state.params - hp.learning_rate * direction, adam=adam), norm


def run_epochs(
    start: UpdateState, minibatches: Minibatch, grad_fn: FlatGradFn, hp: Hyperparams, stops_early: bool
) -> UpdateState:
    """Takes a step on each of the stacked `minibatches` in turn.

    Args:
        stops_early: Whether to end at the first minibatch whose KL divergence is past the target. That
            minibatch counts in the statistics, and its step is not taken.
    """

    def update(old: UpdateState, minibatch: Minibatch) -> tuple[UpdateState, jax.Array]:
        gradient, stats = grad_fn(old, minibatch)
        new, norm = adam_step(old, gradient, hp)
        totals = old.totals + jnp.stack([1.0, *stats, norm])
        # The first minibatch is always taken, or a moving normalizer could stall learning for good.
        too_far = (stats.approx_kl > KL_MARGIN * hp.target_kl) & (old.totals[0] > 0)
        if stops_early:
            new = jax.lax.cond(too_far, lambda: old, lambda: new)
        return new._replace(totals=totals), too_far

    def step(carry: tuple[UpdateState, jax.Array], minibatch: Minibatch) -> tuple[object, None]:
        state, stopped = carry
        if stops_early:
            return jax.lax.cond(stopped, lambda: carry, lambda: update(state, minibatch)), None
        return (update(state, minibatch)[0], stopped), None

    (end, _), _ = jax.lax.scan(step, (start, jnp.zeros((), bool)), minibatches)  # type: ignore[arg-type]
    return end
