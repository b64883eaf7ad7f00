"""Staggered first episodes, the critic's centring, and the limits on the rate and on the spread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.algo import centering, hyperparams, metrics
from ppo_jax.algo.trajectory import Trajectory
from ppo_jax.envs.behaviors import Observation
from ppo_jax.utils.collectives import AXIS_NAME, SINGLE_DEVICE, Collectives
from tests.algo.test_learner import Probe
from tests.training import in_memory, small


def trajectory(reward, terminated=None, truncated=None, active=None, env_done=None):
    reward = jnp.array(reward, jnp.float32)
    terminated, truncated = (
        jnp.zeros(reward.shape, bool) if x is None else jnp.array(x, bool) for x in (terminated, truncated)
    )
    active = jnp.ones(reward.shape, bool) if active is None else jnp.array(active, bool)
    return Trajectory(
        Observation({}, None, active), None, None, None, reward, terminated, truncated, {}, env_done
    )


class Clock(pj.Env):
    """Pays -2 - t / 20 at step t, whatever is done, until the time limit."""

    observation_space = Box(0, 20, (1,))
    action_space = Discrete(2)
    max_episode_steps = 20

    def reset(self, key, params):
        return jnp.float32(0), pj.TimeStep(obs=jnp.zeros(1))

    def step(self, key, t, action, params):
        return t + 1, pj.TimeStep(obs=t[None] + 1, reward=-2 - t / 20)


@pytest.fixture(scope="module")
def clock():
    return Probe(Clock(), env={"num_envs": 512}, ppo={"rollout_steps": 8, "gamma": 0.99})


def test_staggered_envs_spread_over_the_episode_and_only_whole_episodes_are_counted(clock):
    clock.train(10)
    phases = np.bincount(np.int32(clock.state.env.inner), minlength=20)
    assert len(phases) == 20 and phases.min() > 10 and phases.max() < 45  # 25.6 each, on average
    counts = clock.rows["episodes"]
    # A first episode takes 1 to 20 steps, so the next ends after 21 to 40, and two more within 80.
    assert not counts[:2].any() and counts.sum() == 3 * 512
    assert_allclose(clock.rows["episode_length"][2:], 20)
    assert_allclose(clock.rows["episode_return"][2:], -49.5, 1e-5)


def test_an_agent_that_starts_again_within_its_envs_first_episode_is_not_counted():
    ended, env_done = (
        [[1, 0], [0, 0], [1, 1], [0, 0], [1, 1]],
        jnp.array([[x] * 2 for x in (0, 0, 1, 0, 1)], bool),
    )
    whole = trajectory(np.ones((5, 2)), terminated=ended, env_done=env_done)
    state = metrics.empty_episode_state(2, [], stagger=True)
    for steps, is_staggered in ((slice(2), True), (slice(2, 5), False)):
        part = jax.tree.map(lambda x, steps=steps: x[steps], whole)
        state, _ = metrics.update_episode_stats(state, part, jnp.float32(1), SINGLE_DEVICE)
        assert state.is_staggered.tolist() == [is_staggered] * 2
    assert state.ended.tolist() == [2, 4, 4]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "gymnasium:CartPole-v1", "workers": 0}, "Leave it out\\."),
        ({"id": None}, "env.max_episode_steps"),
    ],
)
def test_staggering_is_refused_where_the_trainer_has_no_time_limit_to_shorten(env, message):
    endless = None if env["id"] else type("Endless", (Clock,), {"max_episode_steps": None})()
    config = small.config(env=env | {"max_episode_steps": None}, ppo={"stagger": True})
    with pytest.raises(pj.UsageError, match=f"ppo.stagger needs a JAX env with a time limit.*{message}"):
        in_memory.build(config, endless)


def test_one_iteration_takes_the_critic_to_the_level_of_a_dense_reward(clock):
    # The first eight rewards are -2.175 on average. Without learning, only the centring moves the values.
    value = clock.train(1, learning_rate=0).outputs([[0], [4]])["value"]
    assert_allclose(value, -217.5, rtol=0.02)


def test_the_centring_ends_after_the_first_iterations(clock):
    def bias(iterations):
        return float(
            clock.train(iterations, learning_rate=0).learner.weights.params["critic_head"]["bias"][0]
        )

    assert bias(centering.ITERATIONS - 1) != bias(centering.ITERATIONS) == bias(centering.ITERATIONS + 3)


RAMP = [[-1.0], [-2], [-3], [-4], [-5], [-6], [-7], [-8]]


@pytest.mark.parametrize(
    ("steps", "gamma", "offset"),
    [
        (trajectory(RAMP), 0.9, -4.5 / 0.1),
        (trajectory(RAMP, truncated=np.arange(8)[:, None] == 7), 0.9, -4.5 / 0.1),
        (trajectory(RAMP, terminated=np.arange(8)[:, None] == 7), 0.9, -36 / (7 * 0.1 + 1)),
        (trajectory([*RAMP, [1e6]], active=np.arange(9)[:, None] < 8), 0.9, -4.5 / 0.1),
        (trajectory(RAMP), 1.0, -4.5 * 1e4),
        (trajectory([[-0.1]] * 8), 0.9, 0),  # a cost for each step
        (trajectory([[-1], [-3], [-1], [-4], [-2], [-4], [-1], [-3]]), 0.9, 0),  # and for each action
        (trajectory([[0], [0], [0], [1], [0], [0], [0], [0]]), 0.9, 0),  # a sparse reward
        (trajectory([[-1, -5]]), 0.9, 0),  # one step shows no correlation
        (trajectory(RAMP, active=np.zeros((8, 1))), 0.9, 0),
    ],
)
def test_the_offset_of_a_critic_that_is_zero_everywhere(steps, gamma, offset):
    assert_allclose(
        centering.value_offset(steps, steps.reward, jnp.float32(gamma), SINGLE_DEVICE), offset, 1e-4
    )


def test_devices_find_the_offset_of_all_their_envs_together():
    def offset(reward):
        return centering.value_offset(trajectory(reward), reward, jnp.float32(0.9), Collectives(2))

    shares = jnp.array([RAMP, [[-1.0]] * 8])  # the second device's reward is not dense by itself
    assert_allclose(jax.vmap(offset, axis_name=AXIS_NAME)(shares), [-2.75 / 0.1] * 2, 1e-4)


@pytest.mark.parametrize(
    ("factor", "kl", "target", "progress", "expected"),
    [
        (1.0, 0.001, np.inf, 0.0, 1.0),
        (1.0, 0.03 * 1.1**4, np.inf, 0.0, 1 / 1.1),
        (0.5, 0.015 / 1.1**4, np.inf, 0.5, 0.55),
        (0.5, 0.05, 0.1, 0.5, 0.5),
        (0.5, 100.0, np.inf, 0.0, 0.5 / 2**0.25),
        (0.5, 0.0, np.inf, 0.0, 0.5 * 2**0.25),
        (0.1, 100.0, np.inf, 0.0, 0.1),
    ],
)
def test_adaptive_linear_lowers_the_rate_while_the_kl_is_past_a_falling_limit(
    factor, kl, target, progress, expected
):
    numbers = map(jnp.float32, (factor, kl, target, progress))
    assert_allclose(hyperparams.next_rate_factor("adaptive_linear", *numbers), expected, 1e-5)


class Costly(Clock):
    """Every action has a cost, so the best spread is 0."""

    action_space = Box(-1, 1, (1,))
    max_episode_steps = 160

    def step(self, key, t, action, params):
        return t, pj.TimeStep(obs=t[None], reward=-jnp.square(action[0]))


@pytest.fixture(scope="module")
def costly():
    return Probe(Costly(), ppo={"learning_rate_schedule": "adaptive_linear", "learning_rate": 0.1})


def test_the_spread_halves_at_most_once_in_a_time_limit(costly):
    assert_allclose(jnp.exp(costly.train(20).learner.weights.params["log_std"]), 0.25, 1e-4)


def test_the_logged_rate_is_the_linear_one_times_what_the_kl_has_left_of_it(costly):
    rows, factor = costly.train(20).rows, 1.0
    for i, (rate, kl) in enumerate(zip(rows["learning_rate"], rows["approx_kl"], strict=True)):
        assert_allclose(rate, 0.1 * factor * (1 - i / 150), 1e-4)
        factor = np.clip(factor * np.clip(0.03 * (1 - i / 150) / kl, 0.5, 2) ** 0.25, 0.1, 1)
    assert factor < 0.7
