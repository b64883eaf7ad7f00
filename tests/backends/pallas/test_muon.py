"""Muon's kernels against XLA's float32: interpreted anywhere, and compiled where there is a GPU."""

import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.muon import MUON, hidden_matrices
from ppo_jax.backends.base import Workload
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import PPOConfig
from tests.backends.pallas.test_against_autodiff import assert_same_update, gap

PPO = PPOConfig(rollout_steps=4, minibatches=2, shuffle_block=8, optimizer="muon")
CASES = {
    "whole": ({"obs": 70, "actions": "box", "hidden": [20, 5], "critic_hidden": [7, 40]}, None),
    "strips": ({"obs": 19, "hidden": [70, 24], "critic_hidden": [9, 66]}, Tuning(streamed=True)),
    "shared": ({"obs": 3, "actions": "mixed", "hidden": [12], "shared": True}, Tuning(streamed=True)),
}


@pytest.fixture(scope="module")
def case(make_policy):
    """Gives a trial, and its update from the kernels and from XLA. The parameters are their change."""

    @functools.cache
    def build(name):
        policy = make_policy(**CASES[name][0])

        def update(backend, trial):
            weights, _, _, batch, minibatches, adam, hp = trial
            end = backend.run_epochs(weights.params, adam, batch, minibatches, hp, True, with_muon=True)
            return end._replace(params=end.params - ravel_pytree(weights.params)[0])

        fused = FusedBackend(policy, CASES[name][1], interpret=jax.default_backend() != "gpu")
        exact = jax.default_matmul_precision("highest")(functools.partial(update, Backend(policy)))
        return (
            make_trial(policy, Workload(PPO, 40)),
            jax.jit(functools.partial(update, fused)),
            jax.jit(exact),
        )

    def copied(name):
        trial, *updates = build(name)
        return jax.tree.map(np.array, trial), *updates

    return copied


@pytest.mark.parametrize("name", CASES)
def test_each_matrix_takes_xlas_steps(case, name):
    trial, fused, exact = case(name)
    found, expected = fused(trial), exact(trial)
    assert_same_update(found, expected)
    for matrix in hidden_matrices(trial.weights.params):
        assert gap(found.params[matrix.place], expected.params[matrix.place]) < 0.01
        assert not found.opt_state.nu[matrix.place].any()
    jax.tree.map(np.testing.assert_array_equal, found, fused(trial))


@pytest.mark.parametrize("name", ["strips", "shared"])
def test_the_next_minibatch_sees_a_long_step_in_the_streamed_weights(case, name):
    trial, fused, exact = case(name)
    trial.hp.learning_rate[...] = 0.1
    np.testing.assert_allclose(fused(trial).totals, exact(trial).totals, rtol=0.01)


@pytest.mark.parametrize("name", ["whole", "strips"])
@pytest.mark.parametrize("scale", [1e6, 1e-6])
def test_the_step_does_not_depend_on_the_size_of_the_momentum(case, name, scale):
    """Either size is beyond float16. Clipping keeps the gradient as small beside the momentum as it was."""
    trial, fused, exact = case(name)
    trial.adam.mu[:] *= scale
    trial.hp.max_grad_norm[...] *= scale
    found, expected = fused(trial), exact(trial)
    for matrix in hidden_matrices(trial.weights.params):
        assert gap(found.params[matrix.place], expected.params[matrix.place]) < 0.01


@pytest.mark.parametrize("name", ["whole", "strips"])
def test_a_minibatch_past_the_target_kl_moves_nothing(case, name):
    trial, fused, exact = case(name)
    trial.hp.target_kl[...] = 1e-6
    found = fused(trial)
    assert (found.totals[0], found.opt_state.count - trial.adam.count) == (2, 1)
    assert_same_update(found, exact(trial))


@pytest.mark.parametrize("name", ["whole", "strips"])
def test_a_new_run_with_no_agent_present_moves_nothing(case, name):
    trial, fused, _ = case(name)
    trial.batch.active[:] = False
    assert not fused(trial._replace(adam=MUON.init(trial.weights.params))).params.any()


@pytest.mark.parametrize("name", ["whole", "strips"])
def test_a_nan_is_not_hidden(case, name):
    trial, fused, _ = case(name)
    trial.batch.features.vector[trial.minibatches.tiles[0, 0], 0, 0, 0] = np.nan
    assert np.isnan(fused(trial).params).all()
