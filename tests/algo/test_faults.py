"""A JAX env's fault is contained inside the compiled program, and an update that is not finite is undone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_equal

import ppo_jax as pj
from ppo_jax.algo import faults
from ppo_jax.algo.advantages import gae
from ppo_jax.algo.metrics import FAULT_COUNTS, FAULT_PREFIX, NAN_SOURCES
from ppo_jax.envs import batch
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.utils import devices
from tests.algo.test_learner import Probe
from tests.known_envs import Duel
from tests.training import in_memory, small


def test_a_void_step_gives_the_advantages_of_a_truncation_before_it():
    reward, value = np.float32([[1], [2], [0], [3]]), np.float32([[4], [8], [16], [2]])
    next_value, is_third = np.float32([[8], [16], [np.nan], [6]]), np.arange(4)[:, None] == 2
    advantage = gae(reward, value, next_value, is_third, is_third & False, 0.5, 0.5, faulted=is_third)
    # The errors are 1 + 8/2 - 4 = 1 and 2 + 16/2 - 8 = 2, and in the next episode 3 + 6/2 - 2 = 4.
    assert advantage.ravel().tolist() == [1 + 2 / 4, 2, 0, 4]


class Glitching(pj.Env):
    """It pays 1 a step, for 4 steps, and shows the step. Its params say which share of what goes bad.

    The last observation of an episode is that of step 1, so with a gamma of 1/2 every value is 2.
    """

    observation_space, action_space = Box(0, 4, (1,)), Discrete(2)
    max_episode_steps = 4
    default_params = {"obs": 0.0, "reward": 0.0, "reset": 0.0, "huge": 0.0}

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(
            jnp.where(jax.random.uniform(key, (1,)) < params["reset"], jnp.nan, 0)
        )

    def step(self, key, t, action, params):
        draw = jax.random.uniform(key)
        obs = jnp.where(draw < params["obs"], jnp.inf, jnp.where(t == 3, 1.0, t + 1.0))
        reward = jnp.where(draw < params["reward"], jnp.nan, jnp.where(draw < params["huge"], 3e38, 1.0))
        return t + 1, pj.TimeStep(obs[None], reward)


IN_STEP = {"stagger": False}  # so that the log counts every sound episode


@pytest.fixture(scope="module")
def probe():
    return Probe(Glitching(), ppo=IN_STEP)


@pytest.mark.parametrize("place", ["obs", "reward", "reset"])
def test_faults_bend_no_value_normalizer_or_score(probe, place):
    """Were a fault a termination, or its step learned from, values would be 10% lower or more."""
    probe.train(env_params={place: 0.2})
    assert_allclose(probe.outputs([[0], [1], [2], [3]])["value"], 2, atol=0.03)
    assert_allclose(probe.rows["episode_return"], 4, rtol=1e-6)
    assert not probe.rows["nan_code"].any()
    # Each step is reached, and is then sound, in 80% of the cases. A bad reset takes nothing from that.
    shares = np.ones(4) if place == "reset" else 0.8 ** np.arange(4)
    assert_allclose(
        probe.learner.weights.obs_moments["obs"].mean, shares @ np.arange(4) / shares.sum(), atol=0.02
    )


@pytest.mark.parametrize(("place", "mark"), [("obs", np.inf), ("reward", np.nan), ("reset", -np.inf)])
def test_faults_are_counted_and_the_first_is_kept(probe, place, mark):
    params = {**probe.traced.env_params, place: np.float32(0.002)}
    _, metrics = probe.advance(probe.first, probe.traced._replace(env_params=params), 100)
    faulted, sound = metrics[FAULT_COUNTS][:100].T
    expected = 0.002 * 100 * 32 * 16 / (4 if place == "reset" else 1)
    assert 0.6 * expected < faulted.sum() < 1.4 * expected
    assert_equal(np.asarray(sound), np.asarray(metrics["agent"][:100, 1]))  # the log's episodes
    assert metrics[FAULT_PREFIX + "iteration"] == np.flatnonzero(faulted)[0]
    assert_equal(np.asarray(metrics[FAULT_PREFIX + "mark"]), mark)
    assert probe.advance(probe.first, probe.traced, 3)[1][FAULT_PREFIX + "iteration"] == faults.NEVER


def test_the_form_for_a_gpu_has_the_same_faults_and_samples(probe, monkeypatch):
    params = {**probe.traced.env_params, **dict.fromkeys(("obs", "reward", "reset"), np.float32(0.05))}
    traced = probe.traced._replace(env_params=params)
    expected_state, expected = jax.device_get(probe.advance(probe.first, traced, 2))
    monkeypatch.setattr(devices, "is_gpu", lambda: True)
    state, metrics = jax.device_get(Probe(Glitching(), ppo=IN_STEP).advance(probe.first, traced, 2))
    assert metrics[FAULT_COUNTS][:2].all()
    assert_allclose(metrics.pop("agent"), expected.pop("agent"), atol=1e-4)
    assert_equal(
        (metrics, state.env, state.obs_samples), (expected, expected_state.env, expected_state.obs_samples)
    )


def test_an_update_that_is_not_finite_is_undone_and_the_next_goes_on(probe):
    assert NAN_SOURCES[int(probe.train(1, learning_rate=1e38).rows["nan_code"][0])] in (
        "gradients",
        "parameters",
    )
    assert_equal(*jax.device_get((probe.learner, probe.first.learners["agent"])))
    is_undone = probe.train(env_params={"huge": 2e-4}).rows["nan_code"] > 0
    assert 3 < is_undone.sum() < 30
    assert_allclose(probe.outputs([[0], [1], [2], [3]])["value"], 2, atol=0.03)


def test_a_large_env_resets_after_a_fault_too_and_an_ending_may_show_anything(monkeypatch):
    class Ending(Glitching):
        def step(self, key, t, action, params):
            return t + 1, pj.TimeStep(jnp.full(1, jnp.nan), 1.0, terminated=action == 1)

    monkeypatch.setattr(batch, "_BULK_RESET_BYTES", 0)
    env, keys = EnvBatch(Ending(), params := Ending.default_params), jax.random.split(jax.random.key(0), 2)

    @jax.jit
    def step():
        draws = jax.tree.map(lambda x: x[0], env.sample_randomness(keys, 1, params))
        return env.step(draws, env.start(keys, params)[0], {"agent": {"action": jnp.arange(2)}}, params)

    state, transitions = step()
    assert transitions["agent"].reward.tolist() == [np.inf, 1] and transitions["agent"].terminated.all()
    assert (
        state.inner.tolist()
        == state.steps.tolist()
        == transitions["agent"].next.obs["obs"][:, 0].tolist()
        == [0, 0]
    )


class FaultyDuel(Duel):
    """The second duelist always wins, unless its reward is NaN."""

    def step(self, key, state, action, params):
        reward = jnp.array([-1, jnp.where(jax.random.uniform(key) < params["stake"], jnp.nan, 1)])
        return (), {"duelist": pj.TimeStep(jnp.zeros((2, 2)), reward)}


def test_one_agents_fault_voids_the_match_and_rates_nobody():
    config = small.config(env={"max_episode_steps": 3}, self_play={"pool_size": 2}, eval={"enabled": False})
    program = in_memory.started(in_memory.build(config, FaultyDuel()))
    before = jax.device_get(program.snapshot()[0])
    (metrics,) = program.advance(2)
    assert (
        metrics[FAULT_COUNTS][:2].tolist() == [[small.BATCH, 0]] * 2 and not metrics["duelist"][:2, :2].any()
    )
    after = jax.device_get(program.snapshot()[0])
    assert all(np.isfinite(x).all() for x in after.values()) and after["league.rating"] == 1200
    weights = [name for name in before if name.startswith("learners.duelist.weights")]
    assert_equal([after[name] for name in weights], [before[name] for name in weights])
