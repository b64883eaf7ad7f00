"""The kernel that clips a gradient and takes an Adam step, as `algo.epochs` does.

Under Muon it only updates the momentum of the hidden layers' weights, and `muon.py` takes their step.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ppo_jax.algo.epochs import ADAM_B1, ADAM_B2, ADAM_EPS, KL_MARGIN, STAT_NAMES
from ppo_jax.algo.muon import MOMENTUM
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.gradient import read_coefficients
from ppo_jax.backends.pallas.layers import Packed, write_weights
from ppo_jax.backends.pallas.layout import ALIGNMENT
from ppo_jax.backends.pallas.ops import Ref, block_index, shapes_of, vector_of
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


class Momentum(NamedTuple):
    """What Muon orthogonalizes. Only the places of the hidden layers' weights mean anything."""

    packed: Any  # [bodies, layout.size]
    squares: Any = None  # [bodies, blocks]: their sum in each block of `ALIGNMENT`, until it is normalized


def adam_step(
    state: PackedState,
    gradient: MeanGradient,
    coefficients: jax.Array,
    first_count: jax.Array,
    stops_early: bool,
    muons: range | None,
    interpret: bool,
) -> tuple[PackedState, Momentum | None]:
    """Returns the state after one minibatch, and what is left to Muon.

    Args:
        coefficients: As in `gradient.Inputs`.
        first_count: int32 `[1]`, Adam's count when the update began.
        stops_early: Whether a minibatch past the target KL sets the flag, in place of taking its step.
        muons: The places of the weights that Muon moves, if it is the optimizer.
    """
    bodies, size = state.mu.shape

    def mlp_adam(
        moments_and_params: tuple[Ref, Ref, Ref],
        totals_ref: Ref,
        gradient: MeanGradient,
        coefficients_ref: Ref,
        first_count_ref: Ref,
        out: PackedState,
        momentum_out: Momentum | None,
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
        mu_share, nu_share = _share(ADAM_B1, count), _share(ADAM_B2, count)
        params -= hp.learning_rate * (mu / mu_share) / (jnp.sqrt(nu / nu_share) + ADAM_EPS)

        ahead: Any = None
        if muons:
            momentum = (1 - MOMENTUM) * clipped + MOMENTUM * old[0]
            ahead = MOMENTUM * momentum / _share(MOMENTUM, count + 1)
            ahead += (1 - MOMENTUM) * clipped / _share(MOMENTUM, count)
            is_muons = (block >= muons.start // ALIGNMENT) & (block < muons.stop // ALIGNMENT)
            mu, nu, params = _choose(is_muons, (momentum, *old[1:]), (mu, nu, params))

        stopped: Any = 0.0
        if stops_early:
            too_far = (stats.approx_kl > KL_MARGIN * hp.target_kl) & (observation > 0)
            mu, nu, params = _choose(too_far, old, (mu, nu, params))
            ahead = jnp.where(too_far, 0.0, ahead) if muons else None  # Muon's step along 0 is 0
            stopped = too_far.astype(jnp.float32)  # Pallas mistypes a `where` of two Python scalars
        out.mu[place], out.nu[place] = mu, nu
        write_weights(out.params, place, params)
        if momentum_out:
            momentum_out.packed[place], momentum_out.squares[body, block] = ahead, (ahead * ahead).sum()

        @pl.when((block == 0) & (body == 0))
        def _() -> None:
            out.totals[:] = totals_ref[:] + vector_of([1.0, *stats, norm, stopped], TOTALS)

    squares = jax.ShapeDtypeStruct((bodies, size // ALIGNMENT), jnp.float32)
    shapes = shapes_of((state, Momentum(state.mu, squares) if muons else None))
    # All programs read the totals while one writes them, so those cannot be updated in place.
    in_place = {0: 0, 1: 1, 2: 2}
    grid, overwritten = (size // ALIGNMENT, bodies), (state.mu, state.nu, state.params.exact)
    kernel = triton.launch(mlp_adam, grid, shapes, Tuning(), interpret, in_place=in_place)
    return kernel(overwritten, state.totals, gradient, coefficients, first_count)


def _share(decay: float, count: jax.Array) -> jax.Array:
    """Returns the total weight of `count` terms in a moving average that began at 0."""
    return -jnp.expm1(count * math.log(decay))


def _choose(condition: jax.Array, these: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.where(condition, a, b) for a, b in zip(these, others, strict=True)]
