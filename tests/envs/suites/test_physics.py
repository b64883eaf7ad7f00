"""These tests compare `brax:ID` and `playground:ID` with the suites' own stepping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppo_jax import UsageError
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.registry import make_env
from ppo_jax.envs.suites import PACKAGES
from ppo_jax.envs.vector import VectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")

KEY = jax.random.key(0)


def make(id, **kwargs):
    suite = id.partition(":")[0]
    pytest.importorskip(PACKAGES[suite], reason=f"needs the extra: pip install 'ppo-jax[{suite}]'")
    return make_env(EnvConfig(id=id, kwargs=kwargs))


def play(env, steps, limit=None):
    """The transitions of two envs that push to one side, under auto-reset, `[steps, 2, ...]`."""
    quick_check(env, {})
    vector, actions = VectorEnv(env, {}, limit), {"agent": {"action": jnp.ones((2, 1))}}

    @jax.jit
    def run(key):
        state, _ = vector.reset(jax.random.split(key, 2), {})
        draws = vector.sample_randomness(jax.random.split(key, 2), steps, {})
        return jax.lax.scan(lambda state, draw: vector.step(draw, state, actions, {}), state, draws)[1]

    return jax.device_get(run(KEY)["agent"])


def assert_fresh_starts(transitions):
    ended = transitions.terminated | transitions.truncated
    places = [*transitions.next.obs["obs"][ended], *transitions.final_obs["obs"][ended]]
    assert len(np.unique(places, axis=0)) == 2 * ended.sum() >= 8


def test_brax_steps_as_it_does_itself():
    env = make("brax:inverted_pendulum", backend="spring")
    from brax import envs

    reference, action = envs.get_environment("inverted_pendulum", backend="spring"), jnp.array([0.3])
    expected = jax.jit(reference.step)(jax.jit(reference.reset)(KEY), action)
    _, time_step = env.step(KEY, env.reset(KEY, {})[0], action, {})
    np.testing.assert_allclose(time_step.obs, expected.obs, atol=1e-5)
    assert (time_step.reward, env.dt, env.max_episode_steps) == (1.0, 0.02, 1000)


def test_a_fall_in_brax_terminates_and_resets_are_fresh():
    transitions = play(make("brax:inverted_pendulum", backend="spring"), 40)
    assert ((np.abs(transitions.final_obs["obs"][..., 1]) > 0.2) == transitions.terminated).all()
    assert not transitions.truncated.any()
    assert_fresh_starts(transitions)


@pytest.fixture(scope="module")
def cartpole():
    return make("playground:CartpoleBalance", episode_length=10, action_repeat=2)


def test_playground_repeats_actions_and_sums_their_rewards(cartpole):
    from mujoco_playground import registry

    reference, action = registry.load("CartpoleBalance", config_overrides={"impl": "jax"}), jnp.array([0.3])
    step = jax.jit(reference.step)
    once = step(jax.jit(reference.reset)(KEY), action)
    twice = step(once, action)
    _, time_step = cartpole.step(KEY, cartpole.reset(KEY, {})[0], action, {})
    np.testing.assert_allclose(time_step.obs, twice.obs, atol=1e-5)
    assert time_step.reward == pytest.approx(once.reward + twice.reward)
    assert time_step.metrics["reward/upright"] == pytest.approx(2, abs=0.01)
    assert cartpole.dt == 0.02


def test_playgrounds_episode_length_truncates_and_resets_are_fresh(cartpole):
    transitions = play(cartpole, 12)
    assert np.flatnonzero(transitions.truncated[:, 0]).tolist() == [4, 9]
    assert not transitions.terminated.any()
    assert_fresh_starts(transitions)


def test_physics_that_blows_up_ends_the_episode_without_nan(cartpole):
    state, _ = cartpole.reset(KEY, {})
    state = state.replace(data=state.data.replace(qvel=state.data.qvel * jnp.nan))
    _, time_step = cartpole.step(KEY, state, jnp.array([0.3]), {})
    assert time_step.terminated
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(time_step))


@pytest.mark.parametrize("id", ["brax:inverted_pendulum", "playground:CartpoleBalance"])
def test_the_picture_follows_the_state(id):
    env = make(id)
    states = [jax.device_get(env.reset(jax.random.key(seed), {})[0]) for seed in (0, 1, 0)]
    try:
        first, other, again = (env.render(state, {}) for state in states)
    except UsageError as error:
        pytest.skip(str(error))
    assert (first.shape, first.dtype) == ((360, 480, 3), np.uint8)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    ("id", "kwargs", "words"),
    [
        ("brax:half_cheetah", {}, "Did you mean halfcheetah"),
        ("brax:ant", {"back_end": "spring"}, "Did you mean backend"),
        ("brax:ant", {"episode_length": 5}, "Set env.max_episode_steps"),
        ("brax:inverted_pendulum", {"backend": "sprung"}, "backend should be in"),
        ("playground:cartpole_balance", {}, "Did you mean CartpoleBalance"),
        ("playground:CartpoleBalance", {"vision_config": {"camres": 1}}, "vision_config.cam_res"),
        ("playground:CartpoleBalance", {"impl": "warp"}, "without Warp"),
        ("playground:CartpoleBalance", {"action_repeat": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_named(id, kwargs, words):
    with pytest.raises(UsageError, match=words):
        make(id, **kwargs)
