"""The kernels against float32 autodiff: interpreted anywhere, and compiled where there is a GPU."""

import functools

import jax
import numpy as np
import pytest

from ppo_jax.backends import self_check
from ppo_jax.backends.job import Job
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.backends.select import select_backend
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import PPOConfig

# A network, then steps, agents and shuffle_block, then a tuning where the default would make one pass.
CASES = {
    "tanh": ({"actions": "mixed", "masked": True}, (8, 128, 64), Tuning(programs=6)),
    "relu": (
        {"obs": 17, "actions": "box", "hidden": [20, 70, 9], "activation": "relu", "shared": True},
        (14, 21, 3),
        Tuning(programs=2),
    ),
    "one layer, two rows": (
        {"obs": 1, "actions": "branches", "masked": True, "hidden": [5], "shared": True},
        (4, 1, 1),
        None,
    ),
    "streamed": ({"obs": 130, "hidden": [256, 40]}, (2, 128, 128), None),
}


@pytest.fixture(scope="module")
def case(make_policy):
    @functools.cache
    def build(name):
        network, (steps, agents, block), tuning = CASES[name]
        policy, ppo = (
            make_policy(**network),
            PPOConfig(rollout_steps=steps, minibatches=2, shuffle_block=block),
        )
        backend = FusedBackend(policy, tuning, interpret=True)
        assert backend.tuning.streamed == (name == "streamed")
        fused = jax.jit(self_check.answers_of(backend))
        exact = jax.jit(self_check.exact_answers_of(policy))
        return functools.partial(make_trial, policy, Job(ppo, agents)), fused, exact

    return build


@pytest.fixture(scope="module")
def trial_of(case):
    return functools.cache(lambda name: case(name)[0]())


def gap(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected) if expected.size else 0.0


def assert_close(found, expected, forward=2e-3, gradient=0.015):
    assert gap(found.head, expected.head) < forward
    assert gap(found.values, expected.values) < forward
    gaps = jax.tree.map(gap, found.gradient, expected.gradient)
    assert np.max(jax.tree.leaves(gaps)) < gradient, gaps
    np.testing.assert_allclose(found.stats, expected.stats, rtol=5 * forward)


@pytest.mark.parametrize("name", CASES)
def test_forward_pass_gradient_and_statistics(case, trial_of, name):
    _, fused, exact = case(name)
    assert_close(fused(trial_of(name)), exact(trial_of(name)))


@pytest.mark.parametrize("name", ["tanh", "relu", "streamed"])
@pytest.mark.parametrize("scale", [1e4, 1e-4, 1e6, 1e-9])
def test_rewards_of_any_size_without_normalization(case, trial_of, name, scale):
    """Advantages and the critic's errors have the rewards' size. The last two are beyond float16."""
    _, fused, exact = case(name)
    trial = trial_of(name)
    params, samples = trial.weights.params, trial.samples
    factor = np.float32(np.clip(scale, 1e-4, 1e4))  # the critic has learned as much of it as it plausibly can
    params = params | {"critic_head": jax.tree.map(lambda x: x * factor, params["critic_head"])}
    trial = trial._replace(
        weights=trial.weights._replace(params=params),
        samples=samples._replace(advantage=samples.advantage * scale, target=samples.target * scale),
        minibatches=trial.minibatches._replace(
            advantage_mean=np.zeros(2, np.float32), advantage_factor=np.ones(2, np.float32)
        ),
        c=trial.c._replace(entropy_coef=np.float32(0)),  # it would drown a small gradient
    )
    assert_close(fused(trial), exact(trial), forward=4e-3)


@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_observations_beyond_float16(case, trial_of, name):
    """Features of very different sizes, under a first layer that has adapted to them."""
    _, fused, exact = case(name)
    trial = jax.tree.map(np.array, trial_of(name))
    vector = trial.samples.features.vector
    sizes = np.geomspace(1e-6, 1e7, vector.shape[-1], dtype=np.float32)
    vector *= sizes
    for body in {"actor", "critic", "shared"} & set(trial.weights.params):
        trial.weights.params[body]["dense_0"]["kernel"] /= sizes[:, None]
    found, expected = fused(trial), exact(trial)
    assert_close(found, expected)
    for body in {"actor", "critic", "shared"} & set(trial.weights.params):
        rows = (answers.gradient[body]["dense_0"]["kernel"] for answers in (found, expected))
        assert max(map(gap, *rows)) < 0.03


def test_observations_that_saturate_tanh(case):
    trial_with, fused, exact = case("tanh")
    trial = trial_with(obs_scale=100.0)
    assert_close(fused(trial), exact(trial), gradient=0.03)


@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_a_nan_observation_is_not_hidden(case, trial_of, name):
    trial = jax.tree.map(np.array, trial_of(name))
    trial.samples.features.vector[trial.minibatches.tiles[0, 0], 0, 0, 0] = np.nan
    found = case(name)[1](trial)
    assert np.isnan(found.values).sum() == 1
    assert np.isnan(found.gradient["critic_head"]["kernel"]).all()


def test_under_vmap_each_member_gets_its_own_answers(case, trial_of):
    _, fused, exact = case("one layer, two rows")
    first = trial_of("one layer, two rows")
    second = first._replace(weights=jax.tree.map(lambda x: 0.99 * x, first.weights))
    both = jax.vmap(fused)(jax.tree.map(lambda *x: np.stack(x), first, second))
    assert_close(jax.tree.map(lambda x: x[1], both), exact(second))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU from Ampere on")
@pytest.mark.parametrize("network", [{}, {"hidden": [256, 256]}, *(case[0] for case in CASES.values())])
@pytest.mark.parametrize("block", [1, 64])
def test_on_a_gpu_they_are_chosen_right_and_repeatable(make_policy, network, block):
    policy, ppo = make_policy(**network), PPOConfig(rollout_steps=64, minibatches=8, shuffle_block=block)
    backend, remark = select_backend(policy, "auto", Job(ppo, 4096))
    assert (backend.name, remark) == ("fused", None)
    trial = make_trial(policy, Job(ppo, 4096))
    fused = jax.jit(self_check.answers_of(backend))
    first = fused(trial)
    assert_close(first, self_check.exact_answers_of(policy)(trial), forward=5e-3, gradient=0.03)
    jax.tree.map(np.testing.assert_array_equal, first, fused(trial))
