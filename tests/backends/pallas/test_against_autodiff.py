"""The kernels against float32 autodiff: interpreted anywhere, and compiled where there is a GPU."""

import functools

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import self_check
from ppo_jax.backends.base import Workload
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.backends.select import select_backend
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.preprocessing import VECTOR

ROBOT = Dict(gait=Discrete(3), ground=Box(-1.0, 1.0, (70,)), joints=Box(-1.0, 1.0, (2, 5)))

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
    "own widths, stacked, value clip": (
        {
            "obs": Dict(gait=Discrete(3), joints=Box(-1.0, 1.0, (2,))),
            "hidden": [20, 5],
            "critic_hidden": [7, 40],
            "frame_stack": 2,
        },
        (4, 40, 8),
        None,
    ),
    "absent agents, value clip": (
        {"actions": "mixed", "masked": True, "hidden": [20], "shared": True},
        (14, 21, 3),
        Tuning(programs=2),
    ),
    "absent agents, streamed": ({"actions": "box", "hidden": [24]}, (2, 128, 128), Tuning(streamed=True)),
    "streamed": ({"obs": 130, "hidden": [256, 40]}, (2, 128, 128), None),
    "elu, critic only": (
        {"obs": ROBOT, "critic_only": ["ground"], "actions": "box", "hidden": [24, 16], "activation": "elu"},
        (4, 40, 8),
        None,
    ),
    "swish, critic only, streamed": (
        {
            "obs": ROBOT,
            "critic_only": ["gait"],
            "actions": "mixed",
            "hidden": [24, 16],
            "activation": "swish",
        },
        (4, 70, 2),
        Tuning(streamed=True),
    ),
}


@pytest.fixture(scope="module")
def case(make_policy):
    @functools.cache
    def build(name):
        network, (steps, agents, block), tuning = CASES[name]
        policy, value_clip = make_policy(**network), 0.2 if "value clip" in name else None
        ppo = PPOConfig(rollout_steps=steps, minibatches=2, shuffle_block=block, value_clip=value_clip)
        backend = FusedBackend(policy, tuning, interpret=True)
        assert backend.tuning.streamed == ("streamed" in name)
        fused = jax.jit(self_check.answers_of(backend))
        exact = jax.jit(self_check.exact_answers_of(policy))
        workload = Workload(ppo, agents)
        return functools.partial(make_trial, policy, workload), fused, exact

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
    np.testing.assert_array_equal(found.sampled.action.discrete, expected.sampled.action.discrete)
    assert gap(found.sampled.action.continuous, expected.sampled.action.continuous) < forward
    assert gap(found.sampled.log_prob, expected.sampled.log_prob) < forward
    gaps = jax.tree.map(gap, found.gradient, expected.gradient)
    assert np.max(jax.tree.leaves(gaps)) < gradient, gaps
    np.testing.assert_allclose(found.stats, expected.stats, rtol=5 * forward)


def assert_same_update(found, expected):
    assert found.opt_state.count == expected.opt_state.count
    assert np.max(jax.tree.leaves(jax.tree.map(gap, found, expected))) < 0.015
    np.testing.assert_allclose(found.totals, expected.totals, rtol=0.01)


@pytest.mark.parametrize("name", CASES)
def test_acting_values_gradient_and_update(case, trial_of, name):
    _, fused, exact = case(name)
    found, expected = fused(trial_of(name)), exact(trial_of(name))
    assert_close(found, expected)
    assert_same_update(found.update, expected.update)


@pytest.mark.parametrize("max_grad_norm", [0.25, np.inf])
def test_the_first_adam_steps_with_and_without_clipping(case, trial_of, max_grad_norm):
    _, fused, exact = case("tanh")
    trial = trial_of("tanh")
    trial = trial._replace(
        adam=jax.tree.map(np.zeros_like, trial.adam)._replace(nu=trial.adam.nu / 100),
        hp=trial.hp._replace(max_grad_norm=np.float32(max_grad_norm)),
    )
    assert_same_update(fused(trial).update, exact(trial).update)


def test_an_update_stops_at_the_first_minibatch_past_the_target_kl(make_policy, trial_of):
    policy, trial = make_policy(**CASES["one layer, two rows"][0]), trial_of("one layer, two rows")
    params, batch = trial.weights.params, trial.batch
    batch = batch._replace(log_prob=batch.log_prob.at[3].add(-4.0))  # its KL divergence is above 25

    def updater(backend):
        @jax.jit
        def update(tiles, hp):
            minibatches = jax.tree.map(lambda x: x[np.zeros(4, int)], trial.minibatches)._replace(tiles=tiles)
            end = backend.run_epochs(params, trial.adam, batch, minibatches, hp, True)
            return end._replace(params=end.params - ravel_pytree(params)[0])

        return update

    fused, exact = updater(FusedBackend(policy, interpret=True)), updater(Backend(policy))
    near, far, hp = [0, 1], [2, 3], trial.hp._replace(target_kl=np.float32(1))
    for tiles, observation, steps in (
        ([near, near, near, near], 4, 4),
        ([near, near, far, near], 3, 2),
        ([far, far, near, near], 2, 1),  # the first is always taken
    ):
        end = fused(np.int32(tiles), hp)
        assert (end.totals[0], end.opt_state.count - trial.adam.count) == (observation, steps)
        assert_same_update(end, exact(np.int32(tiles), hp))


@pytest.mark.parametrize("name", [name for name in CASES if "absent" in name])
def test_absent_rows_add_nothing_whatever_their_ratio(case, trial_of, name):
    fused, trial = case(name)[1], jax.tree.map(np.array, trial_of(name))
    before, absent = jax.device_get(fused(trial)), ~trial.batch.active
    trial.batch.log_prob[absent] = -1e9
    trial.batch.target[absent] += 100
    np.testing.assert_equal(jax.device_get(fused(trial)), before)

    trial.batch.active[:] = False
    found = fused(trial)
    assert not any(np.any(x) for x in jax.tree.leaves((found.gradient, found.stats)))


def test_a_pool_of_snapshots_acts_under_vmap(make_policy):
    policy, ppo = make_policy(**CASES["tanh"][0]), PPOConfig(rollout_steps=2, minibatches=2, shuffle_block=1)
    trials = [make_trial(policy, Workload(ppo, 70), seed=seed) for seed in range(3)]
    pool = jax.tree.map(lambda *x: np.stack(x), *trials)

    def act(backend, trial):
        weights = backend.acting_weights(trial.weights)
        return backend.act(weights, trial.observation, policy.initial_memory(70), trial.noise)

    found, expected = (
        jax.jit(jax.vmap(functools.partial(act, backend)))(pool)
        for backend in (FusedBackend(policy, interpret=jax.default_backend() != "gpu"), Backend(policy))
    )
    np.testing.assert_array_equal(found.action.discrete, expected.action.discrete)
    assert gap(found.action.continuous, expected.action.continuous) < 2e-3
    assert gap(found.log_prob, expected.log_prob) < 2e-3


def test_acting_clips_observations_and_only_centres_those_that_never_varied(case, trial_of):
    _, fused, exact = case("relu")
    trial = jax.tree.map(np.array, trial_of("relu"))
    trial.observation.obs["obs"][:, :2] = 1e6, -np.inf
    trial.weights.obs_moments["obs"].var[2] = 0
    assert_close(fused(trial), exact(trial))


def test_acting_never_takes_a_masked_choice(case, trial_of):
    trial = jax.tree.map(np.array, trial_of("tanh"))
    trial.noise.gumbel[~trial.observation.mask] = 1e4
    choices = case("tanh")[1](trial).sampled.action.discrete
    assert np.take_along_axis(trial.observation.mask, choices + np.array([0, 3]), 1).all()


def test_the_actor_does_not_read_what_only_the_critic_sees(case, trial_of):
    fused, trial = case("elu, critic only")[1], jax.tree.map(np.array, trial_of("elu, critic only"))
    before = jax.device_get(fused(trial))
    trial.observation.obs["obs.ground"] += 1
    trial.batch.features.separate["obs.ground"] += 1
    after = jax.device_get(fused(trial))
    np.testing.assert_equal(after.sampled, before.sampled)
    np.testing.assert_equal(after.gradient["actor"], before.gradient["actor"])
    assert gap(after.values, before.values) > 0.1


@pytest.mark.parametrize("name", ["tanh", "relu", "streamed"])
@pytest.mark.parametrize("scale", [1e4, 1e-4, 1e6, 1e-9])
def test_rewards_of_any_size_without_normalization(case, trial_of, name, scale):
    """Advantages and the critic's errors have the rewards' size. The last two are beyond float16."""
    _, fused, exact = case(name)
    trial = trial_of(name)
    params, batch = trial.weights.params, trial.batch
    factor = np.float32(np.clip(scale, 1e-4, 1e4))  # the critic has learned as much of it as it plausibly can
    params = params | {"critic_head": jax.tree.map(lambda x: x * factor, params["critic_head"])}
    trial = trial._replace(
        weights=trial.weights._replace(params=params),
        batch=batch._replace(advantage=batch.advantage * scale, target=batch.target * scale),
        minibatches=trial.minibatches._replace(
            advantage_mean=np.zeros(2, np.float32), advantage_factor=np.ones(2, np.float32)
        ),
        hp=trial.hp._replace(entropy_coef=np.float32(0)),  # it would drown a small gradient
    )
    assert_close(fused(trial), exact(trial), forward=4e-3)


@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_observations_beyond_float16(case, trial_of, name):
    """Features of very different sizes, under a first layer that has adapted to them."""
    _, fused, exact = case(name)
    trial = jax.tree.map(np.array, trial_of(name))
    vector = trial.batch.features.vector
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


@pytest.mark.parametrize("name", CASES)
def test_a_nan_observation_is_not_hidden(make_policy, case, trial_of, name):
    trial = jax.tree.map(np.array, trial_of(name))
    columns = make_policy(**CASES[name][0]).featurize.columns()[VECTOR]
    number = next(run.first for run in columns if not run.choices)
    trial.batch.features.vector[trial.minibatches.tiles[0, 0], 0, 0, number] = np.nan
    trial.observation.obs["obs" if "obs" in trial.observation.obs else "obs.joints"].flat[0] = np.nan
    found = case(name)[1](trial)
    assert np.isnan(found.values).sum() == 1
    assert np.isnan(found.gradient["critic_head"]["kernel"]).all()
    assert np.isnan(found.update.params).all() and np.isnan(found.update.totals[-1])
    assert np.flatnonzero(np.isnan(found.sampled.log_prob)).tolist() == [0]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU from Ampere on")
@pytest.mark.parametrize("network", [{}, {"hidden": [256, 256]}, *(case[0] for case in CASES.values())])
@pytest.mark.parametrize("block", [1, 64])
def test_on_a_gpu_they_are_right_and_repeatable(make_policy, network, block):
    policy, ppo = make_policy(**network), PPOConfig(rollout_steps=64, minibatches=8, shuffle_block=block)
    workload = Workload(ppo, 4096)
    backend, remark = select_backend(policy, "fused", workload)
    assert (backend.name, remark) == ("fused", None)
    trial = make_trial(policy, workload)
    fused = jax.jit(self_check.answers_of(backend))
    first = fused(trial)
    assert_close(first, self_check.exact_answers_of(policy)(trial), forward=5e-3, gradient=0.03)
    jax.tree.map(np.testing.assert_array_equal, first, fused(trial))
