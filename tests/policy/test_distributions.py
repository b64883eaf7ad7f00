"""These tests check the action distribution against probabilities worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ppo_jax.policy.distributions import Action, Distribution, Noise, gumbel_from_uniform

# Three branches, whose chances are in these ratios, and two Gaussians with deviations of 1 and 2.
BRANCHES = (2, 2, 3)
ODDS = [1, 3, 4, 1, 1, 2, 5]
HEAD = np.array([[*np.log(ODDS), 0.5, -1.0]], np.float32)
LOG_STD = np.log([1.0, 2.0]).astype(np.float32)
MASK = np.array([[1, 1, 0, 1, 1, 1, 0]], bool)

CHANCES = [1 / 4, 3 / 4, 4 / 5, 1 / 5, 1 / 8, 2 / 8, 5 / 8]
MASKED_CHANCES = [1 / 4, 3 / 4, 0, 1, 1 / 3, 2 / 3, 0]
both_ways = pytest.mark.parametrize(("mask", "chances"), [(None, CHANCES), (MASK, MASKED_CHANCES)])


@both_ways
def test_probabilities_mode_and_entropy(mask, chances):
    @jax.jit
    def describe(head):
        distribution = Distribution(BRANCHES, head, LOG_STD, mask)
        action = Action(jnp.array([[0, 1, 1]]), jnp.array([[1.5, 3.0]]))
        return (
            distribution.probs(),
            distribution.mode(),
            distribution.entropy(),
            distribution.log_prob(action),
        )

    probs, mode, entropy, log_prob = describe(HEAD)
    assert_allclose(probs, [chances], atol=1e-6)
    assert_array_equal(mode.discrete, [[1, 0, 2] if mask is None else [1, 1, 1]])
    assert_array_equal(mode.continuous, [[0.5, -1.0]])
    gaussians = 1.4189385 + 2.1120857  # of N(0, 1) and N(0, 4)
    assert_allclose(entropy, [gaussians - sum(p * math.log(p) for p in chances if p)], rtol=1e-6)
    densities = 0.2419707 * 0.0539910 / 2  # one deviation from the mean, and two
    assert_allclose(log_prob, [math.log(chances[0] * chances[3] * chances[5] * densities)], rtol=1e-6)


@both_ways
def test_samples_follow_the_distribution(mask, chances):
    count, rng = 40_000, np.random.default_rng(0)

    @jax.jit
    def sample(uniform, normal):
        distribution = Distribution(BRANCHES, jnp.tile(HEAD, (count, 1)), LOG_STD, mask)
        return distribution.sample(Noise(gumbel_from_uniform(uniform), normal))

    action = jax.device_get(sample(rng.random((count, 7)), rng.standard_normal((count, 2))))
    frequencies = [np.bincount(action.discrete[:, i], minlength=n) / count for i, n in enumerate(BRANCHES)]
    assert_allclose(np.concatenate(frequencies), chances, atol=0.01)
    assert_allclose(action.continuous.mean(0), [0.5, -1.0], atol=0.03)
    assert_allclose(action.continuous.std(0), [1.0, 2.0], atol=0.03)


def test_no_logit_or_draw_lifts_a_masked_choice():
    @jax.jit
    def choose(head, uniform):
        distribution = Distribution((3,), head, jnp.zeros(0), jnp.array([[False, True, False]]))
        noise = Noise(gumbel_from_uniform(uniform), jnp.zeros((1, 0)))
        return distribution.mode().discrete, distribution.sample(noise).discrete

    assert_array_equal(choose(np.array([[1e30, -1e6, 1e6]]), np.array([[1.0, 0.0, 1.0]])), [[[1]], [[1]]])


def test_masked_choices_get_no_gradient_and_a_mask_of_nothing_stays_finite():
    def objective(head):
        distribution = Distribution((3,), head, jnp.zeros(0), jnp.array([[1, 1, 0], [0, 0, 0]], bool))
        action = Action(jnp.zeros((2, 1), int), jnp.zeros((2, 0)))
        return (distribution.log_prob(action) + distribution.entropy()).sum()

    value, gradient = jax.jit(jax.value_and_grad(objective))(np.zeros((2, 3)))
    assert_allclose(value, 0, atol=1e-6)  # a uniform choice has a log probability of minus its entropy
    assert_allclose(gradient, [[0.5, -0.5, 0], [0, 0, 0]], atol=1e-6)
