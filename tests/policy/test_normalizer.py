"""These tests check the running moments against numpy, and the scalings that use them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ppo_jax.policy import normalizer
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


def test_the_count_goes_on_past_int32():
    moments = update(Moments(np.float32(3e9), np.float32(1), np.float32(0)), np.full(2**20, 2, np.float32))
    assert_allclose(moments.count, 3e9 + 2**20)
    assert_allclose(moments.mean, 1 + 2**20 / (3e9 + 2**20), rtol=1e-6)


@pytest.mark.parametrize(("mean", "var", "scale"), [(3, 16, 5), (-2, 0, 2), (0, 0, 1)])
def test_the_reward_scale_is_the_root_mean_square(mean, var, scale):
    assert jax.jit(normalizer.reward_scale)(Moments(*np.float32([1, mean, var]))) == scale
