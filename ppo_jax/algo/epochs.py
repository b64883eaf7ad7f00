"""The epochs of an update: an optimizer step on the clipped gradient of each minibatch.

Parameters and gradients are flat vectors here, so that clipping and Adam are few operations for any network.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn, LossStats
from ppo_jax.algo.minibatches import Minibatch
from ppo_jax.policy.policy import Params
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

ADAM_B1, ADAM_B2, ADAM_EPS = 0.9, 0.999, 1e-5
KL_MARGIN = 1.5  # an update stops at this multiple of target_kl, as in Stable-Baselines3
STAT_NAMES = (*LossStats._fields, "grad_norm")

_ADAM_DIRECTION = optax.scale_by_adam(ADAM_B1, ADAM_B2, ADAM_EPS)


def _adam_update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    direction, state = _ADAM_DIRECTION.update(gradient, state)
    return jax.tree.map(jnp.negative, direction), state


# This is `optax.adam(1.0)` with a bare `ScaleByAdamState`, which is what checkpoints and kernels hold.
ADAM = optax.GradientTransformation(_ADAM_DIRECTION.init, _adam_update)


class UpdateState(NamedTuple):
    """What one minibatch hands to the next."""

    params: jax.Array  # flat
    opt_state: Any  # a `CountedState`, or for `ADAM` a `ScaleByAdamState`
    totals: jax.Array  # the number of minibatches seen, and then their sum of each of STAT_NAMES

    @classmethod
    def start(cls, params: jax.Array, opt_state: optax.OptState) -> "UpdateState":
        return cls(params, opt_state, jnp.zeros(1 + len(STAT_NAMES)))

    def gradient_steps(self) -> jax.Array:
        """Returns the number of optimizer steps since the run began."""
        return self.opt_state.count

    def mean_stats(self) -> dict[str, jax.Array]:
        return dict(zip(STAT_NAMES, self.totals[1:] / self.totals[0], strict=True))


class CountedState(NamedTuple):
    """The state of any optimizer but `ADAM`, with the count that Adam keeps by itself."""

    count: jax.Array  # type: ignore[assignment]
    inner: optax.OptState


AuxGradFn = Callable[[UpdateState, Minibatch], jax.Array]  # gives a flat gradient


def on_flat_vectors(optimizer: optax.GradientTransformation, params: Params) -> optax.GradientTransformation:
    """Returns `optimizer` for flat vectors. It still sees the layers, as in `params`, if it could tell."""
    if optimizer is ADAM:
        return ADAM
    unflatten = ravel_pytree(params)[1]

    def init(flat_params: Any) -> CountedState:
        return CountedState(jnp.zeros((), jnp.int32), optimizer.init(unflatten(flat_params)))

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[jax.Array, CountedState]:
        updates, inner = optimizer.update(unflatten(gradient), state.inner, unflatten(params))
        return ravel_pytree(updates)[0], CountedState(optax.safe_increment(state.count), inner)

    return optax.GradientTransformation(init, update)


def optimizer_step(
    optimizer: optax.GradientTransformation, state: UpdateState, gradient: jax.Array, hp: Hyperparams
) -> tuple[UpdateState, jax.Array]:
    """Clips a gradient and takes one step. Also returns the gradient's norm before clipping."""
    norm = jnp.linalg.norm(gradient)
    clipped = gradient * jnp.minimum(1.0, hp.max_grad_norm / norm)
    update, opt_state = optimizer.update(clipped, state.opt_state, state.params)
    return state._replace(params=state.params + hp.learning_rate * update, opt_state=opt_state), norm


def run_epochs(
    grad_fn: GradFn,
    params: Params,
    opt_state: optax.OptState,
    minibatches: Minibatch,
    hp: Hyperparams,
    stops_early: bool,
    optimizer: optax.GradientTransformation = ADAM,
    aux_grad: AuxGradFn | None = None,
    collectives: Collectives = SINGLE_DEVICE,
) -> UpdateState:
    """Takes a step on each of the stacked `minibatches` in turn.

    Args:
        grad_fn: Gives the gradient of PPO's loss, as `losses.grad_fn` does.
        stops_early: Whether to end at the first minibatch whose KL divergence is past the target. That
            minibatch counts in the statistics, and its step is not taken.
        optimizer: From `on_flat_vectors`.
        aux_grad: Gives the gradient of the auxiliary losses, which is added.
    """
    flat_params, unflatten = ravel_pytree(params)

    def minibatch_step(old: UpdateState, minibatch: Minibatch) -> tuple[UpdateState, jax.Array]:
        grads, stats = grad_fn(unflatten(old.params), minibatch)
        gradient = ravel_pytree(grads)[0]
        if aux_grad:
            gradient += aux_grad(old, minibatch)
        gradient, stats = collectives.pmean((gradient, stats))
        new, norm = optimizer_step(optimizer, old, gradient, hp)
        totals = old.totals + jnp.stack([1.0, *stats, norm])
        # The first minibatch is always taken, or a moving normalizer could stall learning for good.
        too_far = (stats.approx_kl > KL_MARGIN * hp.target_kl) & (old.totals[0] > 0)
        if stops_early:
            new = jax.lax.cond(too_far, lambda: old, lambda: new)
        return new._replace(totals=totals), too_far

    def step_unless_stopped(
        carry: tuple[UpdateState, jax.Array], minibatch: Minibatch
    ) -> tuple[tuple[UpdateState, jax.Array], None]:
        state, stopped = carry
        if stops_early:
            return jax.lax.cond(stopped, lambda: carry, lambda: minibatch_step(state, minibatch)), None
        return (minibatch_step(state, minibatch)[0], stopped), None

    start = UpdateState.start(flat_params, opt_state)
    (final, _), _ = jax.lax.scan(step_unless_stopped, (start, jnp.zeros((), bool)), minibatches)
    return final
