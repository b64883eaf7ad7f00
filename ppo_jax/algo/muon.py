"""Muon (Jordan et al. 2024) for the hidden layers' matrices, and Adam for all other parameters.

Muon replaces a matrix's momentum by the nearest matrix whose singular values are all about 1. Its state is
Adam's, on the flat parameters, where `mu` holds the momentum of those matrices and their `nu` stays 0.
"""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.epochs import ADAM
from ppo_jax.policy.policy import Params

MOMENTUM = 0.95
RMS = 0.2  # of a matrix's update, which is about Adam's, so that one learning rate suits both
# Each iteration turns every singular value s into a s + b s^3 + c s^5.
POLYNOMIAL, ITERATIONS, EPSILON = (3.4445, -4.7750, 2.0315), 5, 1e-8


class Matrix(NamedTuple):
    """A matrix among the flat parameters."""

    first: int
    rows: int
    columns: int

    @property
    def place(self) -> slice:
        return slice(self.first, self.first + self.rows * self.columns)


def hidden_matrices(params: Params) -> list[Matrix]:
    """Returns the matrices that Muon updates: all but those of the heads."""
    matrices, first = [], 0
    for path, x in jax.tree.leaves_with_path(params):
        if x.ndim == 2 and x.size and "head" not in path[0].key:
            matrices.append(Matrix(first, *x.shape))
        first += x.size
    return matrices


def orthogonalize(matrix: jax.Array) -> jax.Array:
    """Returns a matrix `[rows, columns]` with its singular values near 1, by Newton-Schulz iterations."""
    a, b, c = POLYNOMIAL
    is_tall = matrix.shape[0] >= matrix.shape[1]
    x = (matrix if is_tall else matrix.T) / (jnp.linalg.norm(matrix) + EPSILON)
    for _ in range(ITERATIONS):
        gram = x.T @ x
        x = a * x + x @ (b * gram + c * (gram @ gram))
    return x if is_tall else x.T


def _init(params: Any) -> optax.OptState:
    return ADAM.init(ravel_pytree(params)[0])


def _update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.OptState]:
    (gradient, unflatten), matrices = ravel_pytree(grads), hidden_matrices(grads)
    update: Any
    adam: Any
    update, adam = ADAM.update(gradient, state)
    momentum = MOMENTUM * state.mu + (1 - MOMENTUM) * gradient
    # Nesterov's look ahead, with each term corrected for the start from 0.
    ahead = MOMENTUM * momentum / (1 - MOMENTUM ** (adam.count + 1.0))
    ahead += (1 - MOMENTUM) * gradient / (1 - MOMENTUM**adam.count)
    is_muons, by_shape = np.zeros(len(gradient), bool), collections.defaultdict(list)
    for matrix in matrices:
        is_muons[matrix.place] = True
        by_shape[matrix.rows, matrix.columns].append(matrix.place)
    for shape, places in by_shape.items():  # so that the actor's and the critic's share each launch
        steps = jax.vmap(orthogonalize)(jnp.stack([ahead[place].reshape(shape) for place in places]))
        for place, step in zip(places, steps, strict=True):
            update = update.at[place].set(-RMS * math.sqrt(max(shape)) * step.ravel())
    mu, nu = jnp.where(is_muons, momentum, adam.mu), jnp.where(is_muons, 0.0, adam.nu)
    return unflatten(update), adam._replace(mu=mu, nu=nu)


MUON = optax.GradientTransformation(_init, _update)  # with a learning rate of 1
