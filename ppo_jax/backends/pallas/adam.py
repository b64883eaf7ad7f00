"""The kernel that clips a gradient and takes an Adam step, as `algo.epochs` does."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.algo.epochs import ADAM_B1, ADAM_B2, ADAM_EPS, KL_MARGIN, STAT_NAMES
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.gradient import read_coefficients
from ppo_jax.backends.pallas.layers import Packed, round_weights
from ppo_jax.backends.pallas.layout import ALIGNMENT
from ppo_jax.backends.pallas.ops import Ref, block_index, vector_of
from ppo_jax.backends.pallas.reduction import MeanGradient
from ppo_jax.backends.pallas.tuning import Tuning, side

STOPPED = 1 + len(STAT_NAMES)  # the place in `PackedState.totals` that becomes 1 at the target KL
TOTALS = side(STOPPED + 1)


class PackedState(NamedTuple):
    """An `UpdateState` in the kernels' layout."""

    mu: Any  # [bodies, layout.size]
    nu: Any
    params: Packed
    totals: Any  # [TOTALS]: those of `UpdateState`, and then the flag at `STOPPED`


def adam_step(
    state: PackedState,
    gradient: MeanGradient,
    coefficients: jax.Array,
    first_count: jax.Array,
    stops_early: bool,
    interpret: bool,
) -> PackedState:
    """Returns the state after one minibatch.

    Args:
        coefficients: As in `gradient.Inputs`.
        first_count: int32 `[1]`, Adam's count when the update began.
        stops_early: Whether a minibatch past the target KL sets the flag, in place of taking its step.
    """
    bodies, size = state.mu.shape

    def mlp_adam(
        moments_and_params: tuple[Ref, Ref, Ref],
        totals_ref: Ref,
        gradient: MeanGradient,
        coefficients_ref: Ref,
        first_count_ref: Ref,
        out: PackedState,
    ) -> None:
        block, body = pl.program_id(0), pl.program_id(1)
        place = body, pl.ds(pl.multiple_of(block * ALIGNMENT, ALIGNMENT), ALIGNMENT)
        hp, stats, observation = read_coefficients(coefficients_ref), gradient.loss_stats(), totals_ref[0]
        # Every program finds the norm for itself, which spares a launch.
        every_block = block_index((0, side(gradient.squares.shape[0])))
        norm = jnp.sqrt(triton.load(gradient.squares, every_block, interpret).sum())
        shrink = hp.max_grad_norm / norm
        clipped = gradient.packed[place] * jnp.where(shrink > 1, 1.0, shrink)  # `minimum` would hide a NaN

        old = mu, nu, params = tuple(ref[place] for ref in moments_and_params)
        mu = (1 - ADAM_B1) * clipped + ADAM_B1 * mu
        nu = (1 - ADAM_B2) * clipped * clipped + ADAM_B2 * nu
        count = first_count_ref[0].astype(jnp.float32) + observation + 1
        mu_share, nu_share = (-jnp.expm1(count * math.log(decay)) for decay in (ADAM_B1, ADAM_B2))
        params -= hp.learning_rate * (mu / mu_share) / (jnp.sqrt(nu / nu_share) + ADAM_EPS)

        stopped: Any = 0.0
        if stops_early:
            too_far = (stats.approx_kl > KL_MARGIN * hp.target_kl) & (observation > 0)
            mu, nu, params = (jnp.where(too_far, a, b) for a, b in zip(old, (mu, nu, params), strict=True))
            stopped = too_far.astype(jnp.float32)  # Pallas mistypes a `where` of two Python scalars
        out.mu[place], out.nu[place], out.params.exact[place] = mu, nu, params
        for ref, rounded in zip(out.params.rounded, round_weights(params), strict=False):
            ref[place] = rounded

        @pl.when((block == 0) & (body == 0))
        def _() -> None:
            out.totals[:] = totals_ref[:] + vector_of([1.0, *stats, norm, stopped], TOTALS)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    # All programs read the totals while one writes them, so those cannot be updated in place.
    in_place = {0: 0, 1: 1, 2: 2}
    grid, overwritten = (size // ALIGNMENT, bodies), (state.mu, state.nu, state.params.exact)
    kernel = triton.launch(mlp_adam, grid, [shapes], Tuning(), interpret, in_place=in_place)
    return kernel(overwritten, state.totals, gradient, coefficients, first_count)[0]
