"""Our Muon against optax's, and against a singular value decomposition."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from ppo_jax.algo.muon import MUON, hidden_matrices, orthogonalize

SHAPES = {
    "actor": {"dense_0": {"bias": (7,), "kernel": (3, 7)}, "dense_1": {"kernel": (7, 5)}},
    "actor_head": {"kernel": (5, 2)},
    "critic": {"dense_0": {"kernel": (3, 7)}},
    "log_std": (0,),
}


def random_tree(seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: random.standard_normal(shape, np.float32), SHAPES, is_leaf=lambda x: type(x) is tuple
    )


def test_it_finds_the_hidden_matrices_among_the_flat_parameters():
    assert hidden_matrices(random_tree(0)) == [(7, 3, 7), (28, 7, 5), (73, 3, 7)]


def test_its_steps_are_those_of_optax():
    params = random_tree(0)
    labels = jax.tree.map(lambda x: "muon" if x.ndim == 2 else "adam", params) | {"actor_head": "adam"}
    theirs = optax.partition(
        {"muon": optax.contrib.muon(1.0, consistent_rms=0.2), "adam": optax.adam(1.0, eps=1e-5)}, labels
    )

    def steps(optimizer):
        def step(state, gradient):
            update, state = optimizer.update(gradient, state, params)
            return state, ravel_pytree(update)[0]

        gradients = jax.tree.map(lambda *xs: np.stack(xs), *map(random_tree, range(1, 5)))
        return jax.lax.scan(step, optimizer.init(params), gradients)[1]

    assert_allclose(steps(MUON), steps(theirs), atol=2e-4)


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_it_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    result = left.T @ np.asarray(jax.jit(orthogonalize)(left * [50, 9, 2, 1] @ right)) @ right.T
    assert_allclose(result, np.diag(np.diag(result)), atol=1e-4)
    assert_allclose(np.diag(result), 1, atol=0.35)


def test_a_gradient_of_zero_moves_nothing():
    assert not jax.jit(orthogonalize)(jnp.zeros((3, 2))).any()
