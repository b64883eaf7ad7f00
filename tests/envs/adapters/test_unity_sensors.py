"""The trainer must see what the game will feed its model, in each version of com.unity.ml-agents."""

import numpy as np
import pytest

import ppo_jax as pj
from bench import unity_sensors
from ppo_jax.envs.adapters.unity.env import UnityEnv
from tests.envs import opening
from tests.envs.adapters.unity_editor import editor

# The game's arguments, and the settings that it needs.
PACKAGES = {
    "2.0.1": (["--package", "2.0.1"], {}),
    "3.0.0-exp.1": (["--package", "3.0.0-exp.1"], {}),
    "3.0.0": (["--package", "3.0.0"], {}),
    "4.0.0": (["--package", "4.0.0"], {"pixel_order": "interleaved"}),
    "4.0.0 from git": (["--package", "4.0.0", "--checkout"], {"pixel_order": "planar"}),
    "4.0.1": (["--package", "4.0.1"], {}),
    "4.1.0": (["--package", "4.1.0"], {}),
}


def assert_sees_what_a_model_is_fed(*arguments, **kwargs):
    game, settings = editor("--agents", 1, "--together", *arguments, **kwargs)
    with opening.for_playing(**settings) as env:
        for _ in range(2):  # a stack is partly empty at first
            agents = env.buffers["Seeker"]
            seen, fed = agents.obs["obs.0"][0], game.sensors(game.agents[0])[0].fed(game.package)
            np.testing.assert_allclose(seen / (255 if seen.dtype == np.uint8 else 1), fed, atol=1e-6)
            agents.actions["action.discrete"][:] = agents.mask.argmax(1)[:, None]
            env.step()


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("picture", ["camera", "grey-stack", "grid"])
def test_uncompressed_images(package, picture):
    arguments, kwargs = PACKAGES[package]
    assert_sees_what_a_model_is_fed(*arguments, "--picture", picture, "--uncompressed", **kwargs)


@pytest.mark.parametrize("package", ["2.0.1", "4.0.0", "4.1.0"])
@pytest.mark.parametrize("picture", unity_sensors.PICTURES)
def test_pngs_need_no_setting(package, picture):
    assert_sees_what_a_model_is_fed("--package", package, "--picture", picture)


def test_one_uncompressed_channel_has_no_order_to_ask_for():
    assert_sees_what_a_model_is_fed("--package", "4.0.0", "--picture", "one-tag-grid", "--uncompressed")


@pytest.mark.parametrize(
    ("package", "kwargs", "message"),
    [
        ("4.0.0", {}, r"Camera sends uncompressed.*'4.0.0'.*Set env\.kwargs\.pixel_order=interleaved"),
        ("4.1.0", {"pixel_order": "interleaved"}, "4.1.0 sends planar images"),
    ],
)
def test_an_order_that_is_unknown_or_outdated_stops_the_game(package, kwargs, message):
    _, settings = editor("--package", package, "--camera", "--uncompressed", **kwargs)
    with pytest.raises(pj.UsageError, match=message):
        opening.for_playing(**settings)


def test_a_users_own_grid_sensor_of_one_channel_must_be_named(monkeypatch):
    monkeypatch.setitem(unity_sensors.PICTURES, "one-tag-grid", ("Heat", 1, 1))
    with pytest.raises(pj.UsageError, match=r"env\.kwargs\.grid_sensors=\[Heat\]"):
        assert_sees_what_a_model_is_fed("--picture", "one-tag-grid")
    assert_sees_what_a_model_is_fed("--picture", "one-tag-grid", grid_sensors=["Heat"])


def test_a_grey_camera_of_any_name_shows_by_its_colours(monkeypatch):
    monkeypatch.setitem(unity_sensors.PICTURES, "grey-stack", ("StackingSensor_size3_Eye", 3, 1))
    assert_sees_what_a_model_is_fed("--picture", "grey-stack")


def test_only_the_editor_limits_the_time_scale(tmp_path):
    settings = pj.Config(env={"kwargs": {"time_scale": 200}}).env
    assert UnityEnv(str(tmp_path), "unity:Game", settings).info.time_scale == 200
    with pytest.raises(pj.UsageError, match="the editor allows 100"):
        UnityEnv("editor", "unity:editor", settings)
