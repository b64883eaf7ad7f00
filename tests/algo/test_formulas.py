"""Each expected value is worked out in the test, by hand or by a plain loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppo_jax.algo import hyperparams, minibatches, rollout
from ppo_jax.algo.advantages import explained_variance, gae
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import clip_value_error, combine_terms
from ppo_jax.config.schema import PPOConfig


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        # With gamma 0.5 the errors are 1 + 10 - 10, 2 + 15 - 20 and 3 + 20 - 30, and the trace is 0.4.
        (None, [1 + 0.4 * (-3 + 0.4 * -7), -3 + 0.4 * -7, -7]),
        ("truncated", [1 + 0.4 * -3, -3, -7]),
        ("terminated", [1 + 0.4 * -18, 2 - 20, -7]),
    ],
)
def test_advantages_when_the_middle_step_ends_an_episode(ending, expected):
    reward, value, next_value = jnp.array([[1.0, 2, 3], [10, 20, 30], [20, 30, 40]])[..., None]
    terminated, truncated = (
        jnp.array([[False], [ending == x], [False]]) for x in ("terminated", "truncated")
    )
    assert_allclose(gae(reward, value, next_value, terminated, truncated, 0.5, 0.8)[:, 0], expected, 1e-6)


@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.floats(0, 1))
def test_an_advantage_is_the_discounted_sum_of_errors_to_its_episodes_end(seed, gamma, gae_lambda):
    random = np.random.default_rng(seed)
    reward, value, next_value = random.normal(size=(3, 9, 2)).astype(np.float32)
    ending = random.choice(["", "terminated", "truncated"], (9, 2), p=[0.7, 0.15, 0.15])
    expected = np.zeros((9, 2))
    for t, agent in np.ndindex(9, 2):
        for k in range(t, 9):
            ahead = 0 if ending[k, agent] == "terminated" else gamma * next_value[k, agent]
            expected[t, agent] += (gamma * gae_lambda) ** (k - t) * (
                reward[k, agent] + ahead - value[k, agent]
            )
            if ending[k, agent]:
                break
    endings = ending == "terminated", ending == "truncated"
    assert_allclose(jax.jit(gae)(reward, value, next_value, *endings, gamma, gae_lambda), expected, atol=1e-4)


def test_explained_variance():
    target = jnp.array([0.0, 2, 4, 6])  # its variance is 5
    assert explained_variance(jnp.array([1.0, 1, 5, 5]), target) == pytest.approx(1 - 1 / 5)


def test_the_loss_and_which_samples_the_clip_silences():
    ratio, advantage = np.array([1.5, 1.5, 0.5, 0.5, 1.1]), jnp.array([2.0, -2, 2, -2, 1])
    c = Hyperparams.of(PPOConfig(clip=0.2, value_coef=0.5, entropy_coef=0.1))
    arguments = jnp.log(ratio), advantage, jnp.full(5, 0.7), jnp.array([1.0, -1, 2, 0, 3]), c, jnp.ones(5)
    gradient, stats = jax.grad(combine_terms, has_aux=True)(*arguments)
    loss, _ = combine_terms(*arguments)
    surrogate = (1.2 * 2 - 1.5 * 2 + 0.5 * 2 - 0.8 * 2 + 1.1) / 5
    assert loss == pytest.approx(-surrogate + 0.5 * 3 - 0.1 * 0.7)
    assert stats.clip_fraction == pytest.approx(0.8)
    assert stats.approx_kl == pytest.approx((0.1 - math.log(1.5**2 * 0.5**2 * 1.1)) / 5, rel=1e-5)
    assert_allclose(gradient, np.array([0, 3, -1, 0, -1.1]) / 5, atol=1e-6)


@pytest.mark.parametrize(("schedule", "factor"), [("constant", 1), ("linear", 2 / 3), ("cosine", 0.75)])
def test_schedules_a_third_of_the_way(schedule, factor):
    ppo = PPOConfig(learning_rate_schedule=schedule, clip_schedule=schedule, entropy_schedule=schedule)
    c = hyperparams.scheduled(Hyperparams.of(ppo), ppo, jnp.float32(1 / 3), jnp.float32(5))
    expected = np.array([ppo.learning_rate, ppo.clip, ppo.entropy_coef]) * factor
    assert_allclose([c.learning_rate, c.clip, c.entropy_coef], expected, 1e-6)


@pytest.mark.parametrize(
    ("factor", "kl", "target", "expected"),
    [(3, 0.03, math.inf, 2), (3, 0.03, 0.02, 3), (3, 0.004, math.inf, 4.5), (9, 0, 0.01, 10)],
)
def test_the_adaptive_rate(factor, kl, target, expected):
    assert hyperparams.adapt(*jnp.array([factor, kl, target], jnp.float32)) == pytest.approx(expected)


@pytest.mark.parametrize(("length", "block"), [(1, 1), (1, 4), (4, 2)])
def test_each_sample_is_used_once_an_epoch_and_normalized_within_its_minibatch(length, block):
    numbers = jnp.arange(8 * 16.0).reshape(8, 16)
    tiled = minibatches.tile(numbers, length, block)
    samples = minibatches.TrainBatch(*[None] * 6, advantage=tiled, target=None, active=tiled >= 0)
    dealt = minibatches.shuffle(jax.random.key(0), samples, 8 // length, PPOConfig(epochs=3, minibatches=4))
    batches = np.array([minibatches.gather(tiled, tiles) for tiles in dealt.tiles])
    assert (np.diff(batches, axis=1) == 16).all()  # a sequence is one agent's consecutive steps
    epochs = batches.reshape(3, -1)
    assert (np.sort(epochs) == np.arange(128)).all()
    assert (epochs[0] != epochs[1]).any()
    rows = batches.reshape(12, -1)
    assert_allclose(dealt.advantage_mean, rows.mean(1), 1e-6)
    assert_allclose(dealt.advantage_factor, 1 / rows.std(1), 1e-5)


def test_correlated_noise_stays_standard_normal():
    normal = np.random.default_rng(0).normal(size=(9, 20_000, 1)).astype(np.float32)
    noise = np.asarray(rollout.correlate(normal[0], normal[1:], 0.9))[..., 0]
    assert_allclose(noise.std(1), 1, atol=0.02)
    assert np.corrcoef(noise[5], noise[7])[0, 1] == pytest.approx(0.81, abs=0.01)


def test_a_value_that_has_moved_past_the_clip_towards_its_target_gets_no_gradient():
    old, target = 1.0, 2.0

    def loss(value):
        return clip_value_error(value - target, target - old, 0.2) ** 2

    # Within the clip; past it towards the target; past it the other way; and far beyond the target.
    losses, slopes = jax.vmap(jax.value_and_grad(loss))(jnp.array([1.1, 1.5, 0.5, 3.0]))
    np.testing.assert_allclose(losses, [0.81, 0.64, 2.25, 1.0], rtol=1e-6)
    np.testing.assert_allclose(slopes, [-1.8, 0.0, -3.0, 2.0], rtol=1e-6)


def test_a_time_horizon_cuts_the_trace_and_still_bootstraps():
    ones, never = jnp.ones((5, 1)), jnp.zeros((5, 1), bool)
    advantage = gae(ones, 0 * ones, 2 * ones, never, never, 0.5, 1.0, horizon=2)  # each error is 2
    assert advantage[:, 0].tolist() == [3, 2, 3, 2, 2]
