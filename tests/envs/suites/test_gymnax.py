"""These tests compare `gymnax:ID` with gymnax's own stepping, on whichever version is installed."""

import sys
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppo_jax import UsageError
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import make_env
from ppo_jax.envs.source import describe_env
from ppo_jax.envs.suites import PACKAGES

pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs", "ignore:Explicitly requested dtype")


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax", reason="needs the extra: pip install 'ppo-jax[gymnax]'")


def make(task, **kwargs):
    return make_env(EnvConfig(id=f"gymnax:{task}", kwargs=kwargs))


def play(env, action, steps, params=None, limit=None):
    """The transitions of two envs under auto-reset, `[steps, 2, ...]`."""
    params = resolve_params(env, params or {})
    vector = EnvBatch(env, params, limit)
    actions = {"agent": {"action": jnp.stack([jnp.asarray(action)] * 2)}}

    @jax.jit
    def run(key, params):
        state, _ = vector.reset(jax.random.split(key, 2), params)
        draws = vector.sample_randomness(jax.random.split(key, 2), steps, params)
        return jax.lax.scan(lambda state, draw: vector.step(draw, state, actions, params), state, draws)[1]

    return jax.device_get(run(jax.random.key(0), params)["agent"])


@pytest.mark.parametrize("suite", PACKAGES)
def test_a_missing_suite_gives_its_install_command(suite, monkeypatch):
    monkeypatch.setitem(sys.modules, PACKAGES[suite], None)
    monkeypatch.delitem(sys.modules, f"ppo_jax.envs.suites.{suite}", raising=False)
    with pytest.raises(UsageError, match=rf"not installed. Run: pip install 'ppo-jax\[{suite}\]'"):
        make_env(EnvConfig(id=f"{suite}:anything"))


def test_every_task_traces_as_a_correct_env(gymnax):
    # MNIST downloads its data, and SimpleBandit cannot step in gymnax 0.0.9 itself.
    left_out = {"MNISTBandit-bsuite", *["SimpleBandit-bsuite"] * version("gymnax").startswith("0.")}
    for task in sorted(set(gymnax.registered_envs) - left_out):
        env = make(task)
        quick_check(env, resolve_params(env, {}))


@pytest.mark.parametrize("task", ["Breakout-MinAtar", "DiscountingChain-bsuite"])
def test_an_episode_is_gymnaxs_own(gymnax, task):
    env, (reference, defaults) = make(task), gymnax.make(task)
    params, key = resolve_params(env, {}), jax.random.key(1)
    state, first = jax.jit(env.reset)(key, params)
    obs, reference_state = reference.reset(key, defaults)
    np.testing.assert_array_equal(first.obs, obs)
    step = jax.jit(env.step)
    for count in range(1, env.max_episode_steps + 1):
        state, time_step = step(key, state, count % 3, params)
        obs, reference_state, reward, *endings, _ = reference.step(key, reference_state, count % 3, defaults)
        assert time_step.reward == reward
        assert (time_step.terminated or count == env.max_episode_steps) == any(endings)
        if any(endings):
            break
        np.testing.assert_allclose(time_step.obs, obs, rtol=1e-6)
    assert count > 5


@pytest.mark.parametrize(("limit", "ends"), [(None, [199, 399]), (250, [249])])
def test_the_time_limit_truncates_and_resets_are_fresh(gymnax, limit, ends):
    transitions = play(make("Pendulum-v1"), [0.0], 400, limit=limit)
    assert not transitions.terminated.any()
    assert np.flatnonzero(transitions.truncated[:, 0]).tolist() == ends
    starts, finals = (
        transitions.next.obs["obs"][ends].reshape(-1, 3),
        transitions.final_obs["obs"][ends].reshape(-1, 3),
    )
    assert len(np.unique([*starts, *finals], axis=0)) == 4 * len(ends)


def test_params_reach_the_task_and_a_fall_terminates(gymnax):
    transitions = play(make("CartPole-v1"), 1, 40, params={"theta_threshold_radians": 0.5})
    assert transitions.terminated.sum() >= 2 and not transitions.truncated.any()
    assert ((np.abs(transitions.final_obs["obs"][..., 2]) > 0.5) == transitions.terminated).all()


def test_minatar_takes_kwargs_and_draws_its_grid(gymnax, monkeypatch):
    # In a clone, this id is a path. Its folder would stay importable, and its brax.py would pass for Brax.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    env = make("Breakout-MinAtar", use_minimal_action_set=False)
    id, kwargs = describe_env(env)
    assert env.action_space.n == make_env(EnvConfig(id=id, kwargs=kwargs)).action_space.n == 6
    state, first = jax.device_get(jax.jit(env.reset)(jax.random.key(0), {}))
    cells = env.render(state, {})[20::40, 20::40]
    np.testing.assert_array_equal((cells != cells[0, 0]).any(-1), first.obs.any(-1))


@pytest.mark.parametrize(
    ("task", "kwargs", "words"),
    [
        ("Breakout", {}, "Did you mean Breakout-MinAtar"),
        ("Catch-bsuite", {"row": 5}, "Did you mean rows"),
        ("CartPole-v1", {"gravity": 5}, "set env.params.gravity"),
        ("CartPole-v1", {"max_steps_in_episode": 5}, "Set env.max_episode_steps"),
    ],
)
def test_bad_settings_are_named(gymnax, task, kwargs, words):
    with pytest.raises(UsageError, match=words):
        make(task, **kwargs)


def test_a_classic_task_names_its_actions(gymnax):
    assert make("CartPole-v1").action_names == ("left", "right")
