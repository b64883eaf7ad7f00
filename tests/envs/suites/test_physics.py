"""These tests compare `brax:ID` and `playground:ID` with the suites' own stepping."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import ppo_jax as pj
from ppo_jax import UsageError, import_config
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.registry import make_env
from ppo_jax.envs.suites import PACKAGES
from ppo_jax.inference.env_config import env_settings
from ppo_jax.run.directory import RunDirectory

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")

KEY = jax.random.key(0)


def make(id, **kwargs):
    suite = id.partition(":")[0]
    pytest.importorskip(PACKAGES[suite], reason=f"needs the extra: pip install 'ppo-jax[{suite}]'")
    return make_env(EnvConfig(id=id, kwargs=kwargs))


def play(env, steps, limit=None):
    """The transitions of two envs that push to one side, under auto-reset, `[steps, 2, ...]`."""
    quick_check(env, {})
    vector, actions = EnvBatch(env, {}, limit), {"agent": {"action": jnp.ones((2, 1))}}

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


def heavier_pole(model, keys):
    """A domain randomizer in Playground's form, which scales the pole's mass by 1 to 50."""
    scales = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=50))(keys)
    masses = jax.vmap(lambda scale: model.body_mass.at[-1].multiply(scale))(scales)
    axes = jax.tree.map(lambda leaf: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


@pytest.fixture
def robot(monkeypatch):
    """The id of a task that needs no download: a cartpole with a randomizer and a privileged state."""
    pytest.importorskip("mujoco_playground", reason="needs the extra: pip install 'ppo-jax[playground]'")
    from mujoco_playground import locomotion
    from mujoco_playground._src import mjx_env
    from mujoco_playground._src.dm_control_suite import cartpole

    class Robot(cartpole.Balance):
        def __init__(self, config, config_overrides):
            super().__init__(False, False, config, config_overrides)

        def _get_obs(self, data, info):
            return {"state": super()._get_obs(data, info), "privileged_state": self.mjx_model.body_mass[-1:]}

    monkeypatch.setattr(mjx_env, "ensure_menagerie_exists", lambda: None)
    monkeypatch.setitem(locomotion._envs, "Robot", Robot)
    monkeypatch.setitem(locomotion._cfgs, "Robot", cartpole.default_config)
    monkeypatch.setitem(locomotion._randomizer, "Robot", heavier_pole)
    return "playground:Robot"


def test_each_episode_steps_in_its_own_model_as_under_playgrounds_wrapper(robot):
    from mujoco_playground import registry
    from mujoco_playground._src.wrapper import BraxDomainRandomizationVmapWrapper

    env, keys, actions = make(robot), jax.random.split(KEY, 3), jnp.ones((3, 1))
    states, _ = jax.vmap(env.reset, (0, None))(keys, {})
    _, time_steps = jax.vmap(env.step, (0, 0, 0, None))(keys, states, actions, {})

    model_keys, reset_keys = jax.vmap(jax.random.split, out_axes=1)(jax.random.key_data(keys))
    task = registry.load("Robot", config_overrides={"impl": "jax"})
    reference = BraxDomainRandomizationVmapWrapper(task, lambda model: heavier_pole(model, model_keys))
    expected = jax.jit(lambda: reference.step(reference.reset(reset_keys), actions))().obs
    np.testing.assert_allclose(time_steps.obs["state"], expected["state"], atol=1e-5)
    np.testing.assert_allclose(time_steps.obs["privileged_state"], expected["privileged_state"], rtol=1e-6)
    assert len(np.unique(expected["privileged_state"])) == 3
    assert np.ptp(expected["state"][:, -2]) > 0.01  # the cart's velocity depends on the pole's mass

    nominal = make_env(EnvConfig(id=robot, randomize=False))
    assert nominal.reset(KEY, {})[1].obs["privileged_state"] == pytest.approx(0.1)


def test_a_task_keeps_its_curriculum_over_a_reset(monkeypatch):
    make("playground:CartpoleBalance")
    from mujoco_playground._src.dm_control_suite.cartpole import Balance

    def reset(task, key, inner=Balance.reset):
        state = inner(task, key)
        return state.replace(info=state.info | {"curriculum_id": jnp.array(0), "tries": jnp.array(0)})

    def step(task, state, action):
        counts = {key: state.info[key] + 1 for key in ("curriculum_id", "tries")}
        return state.replace(
            info=state.info | counts, reward=10.0 * counts["curriculum_id"] + counts["tries"]
        )

    monkeypatch.setattr(Balance, "reset", reset)
    monkeypatch.setattr(Balance, "step", step)
    transitions = play(make("playground:CartpoleBalance", episode_length=2), 4)
    assert transitions.reward[:, 0].tolist() == [11, 22, 31, 42]


def test_the_id_alone_gives_a_privileged_critic_and_a_model_that_needs_no_privilege(robot, tmp_path):
    config = pj.Config(total_steps=512, env={"id": robot, "max_episode_steps": 8}, eval={"episodes": 2})
    pj.Trainer(config, run_dir=tmp_path, stop_at_step=256).run()
    assert pj.Trainer(config, run_dir=tmp_path).run().status == "finished"
    assert RunDirectory.open(tmp_path).config().network.critic_only == ["privileged_state"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert not any("privileged" in x.name for x in session.get_inputs())
    model = tmp_path / "policy.onnx"
    assert env_settings(model, pj.load_policy(model), None).randomize


def test_import_config_converts_playgrounds_settings_for_every_task(tmp_path):
    pytest.importorskip("mujoco_playground", reason="needs the extra: pip install 'ppo-jax[playground]'")
    from ppo_jax.envs.suites.playground import tasks

    for task in tasks():
        assert import_config.main([f"playground:{task}", "-o", str(tmp_path / f"{task}.yaml")]) == 0
        assert "left out" not in (tmp_path / f"{task}.yaml").read_text()
    config = pj.load_config(tmp_path / "Go1JoystickFlatTerrain.yaml")
    assert (config.total_steps, config.env.num_envs, config.ppo.rollout_steps) == (200_000_000, 8192, 20)
    assert (config.network.hidden, config.network.critic_only) == ([512, 256, 128], ["privileged_state"])
