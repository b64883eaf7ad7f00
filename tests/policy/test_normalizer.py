"""These tests check the running moments against numpy, and the scalings that use them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ppo_jax.policy import normalizer, outliers
from ppo_jax.policy.normalizer import Moments

update, standardize = jax.jit(normalizer.update), jax.jit(normalizer.standardize)


def moments_of(batches, shape):
    moments = normalizer.empty_moments(shape)
    for batch in batches:
        moments = update(moments, batch)
    return moments


def test_batches_merge_to_the_moments_of_all_the_data_whatever_its_units():
    drift = np.arange(5)[:, None, None]
    data = (np.random.default_rng(0).standard_normal((5, 200, 3)) + drift) * [1, 1e-6, 1] + [0, 0, 1e4]
    data = data.astype(np.float32)
    moments, rows = moments_of(data, (3,)), data.reshape(-1, 3).astype(np.float64)
    assert moments.count == 1000
    assert_allclose(moments.mean, rows.mean(0), rtol=1e-5)
    assert_allclose(moments.var, rows.var(0), rtol=1e-3)


@pytest.mark.parametrize(("shape", "axes"), [((1, 1, 5), (0, 1, 2)), ((3, 1, 1), (0, 2, 3))])
def test_the_pixels_of_a_channel_share_their_moments(shape, axes):
    data = (np.random.default_rng(0).random((6, 3, 4, 5)) * np.arange(1, 6)).astype(np.float32)
    moments = moments_of([data[:3], data[3:]], shape)
    assert_allclose(moments.mean, data.mean(axes).reshape(shape), rtol=1e-5)
    assert_allclose(moments.var, data.var(axes).reshape(shape), rtol=1e-5)


def test_standardizing_scales_clips_and_only_centres_a_constant():
    moments = Moments(np.float32(9), np.array([1.0, 0.0, 7.0]), np.array([4.0, 1e-4, 0.0]))
    assert_allclose(standardize(moments, np.array([[5.0, -1.0, 7.5]])), [[2, -10, 0.5]], rtol=1e-6)
    assert_array_equal(
        standardize(normalizer.empty_moments((3,)), np.array([[5.0, -1.0, 7.5]])), [[5, -1, 7.5]]
    )


@pytest.mark.parametrize("row", [0, 158, 255])  # the pivot, one of the sample, and another
@pytest.mark.parametrize("batch", [0, 7])
@pytest.mark.parametrize("huge", [1e4, -1e37])
def test_one_huge_value_does_not_spoil_the_moments(row, batch, huge):
    data = np.random.default_rng(0).standard_normal((40, 256, 2)).astype(np.float32) * [1, 1e-4] + [0, 0.1]
    clean = moments_of(data, (2,))
    data[batch, row] = huge
    spoiled = moments_of(data, (2,))
    assert_allclose(np.sqrt(spoiled.var), np.sqrt(clean.var), rtol=0.1)
    assert (np.abs(spoiled.mean - clean.mean) < 0.01 * np.sqrt(clean.var)).all()


def test_a_new_level_counts_at_once_and_a_rare_one_soon():
    data = np.random.default_rng(0).standard_normal((30, 256, 2)).astype(np.float32)
    data[10:, :, 0] += 1e6
    data[10:, ::16, 1] = 1e4
    moments = moments_of(data, (2,))
    assert_allclose(moments.var[0], data[..., 0].astype(float).var(), rtol=1e-3)
    assert_allclose(np.sqrt(moments.var[1]), data[..., 1].std(), rtol=0.2)


def test_absent_rows_are_no_measure_for_the_others():
    data, counted = np.zeros(256, np.float32), np.arange(256) < 3
    data[:3] = 1e6, 2e6, 3e6
    assert_allclose(update(normalizer.empty_moments(()), data, counted).mean, 2e6)


def limited_rewards(returns, reward, ended=False):
    return outliers.limited_rewards(
        Moments(*returns), reward, np.full(reward.shape, ended), np.full(reward.shape, True), 0.99, xp=np
    )


def test_one_huge_reward_at_most_doubles_the_scale_of_the_returns():
    reward = np.ones((32, 8))
    reward[3, 0] = -1e9
    assert limited_rewards((0, 0, 0), reward)[3, 0] == -30  # before any return is known
    count, scale = 1e5, 50.0
    limited = limited_rewards((count, scale, 0), reward)
    in_later_returns = limited[3, 0] * 0.99 ** np.arange(2000)
    assert_allclose(np.sqrt(scale**2 + np.square(in_later_returns).sum() / count), 2 * scale, rtol=1e-3)
    assert (np.delete(limited.ravel(), 24) == 1).all()


def test_a_sparse_reward_soon_counts_in_full_however_rare_it_is():
    reward, squares, counted = np.zeros((32, 8)), 0.0, []
    reward[5, 5] = 1000
    for count in 1e7 * np.arange(1, 9):
        counted.append(limited_rewards((count, 0, squares / count), reward, ended=True)[5, 5])
        squares += counted[-1] ** 2
    assert counted[0] == 30 and counted[-2:] == [1000, 1000]


def test_the_count_goes_on_past_int32():
    moments = update(Moments(np.float32(3e9), np.float32(1), np.float32(0)), np.full(2**20, 2, np.float32))
    assert_allclose(moments.count, 3e9 + 2**20)
    assert_allclose(moments.mean, 1 + 2**20 / (3e9 + 2**20), rtol=1e-6)


@pytest.mark.parametrize(("mean", "var", "scale"), [(3, 16, 5), (-2, 0, 2), (0, 0, 1)])
def test_the_reward_scale_is_the_root_mean_square(mean, var, scale):
    assert jax.jit(normalizer.reward_scale)(Moments(*np.float32([1, mean, var]))) == scale
