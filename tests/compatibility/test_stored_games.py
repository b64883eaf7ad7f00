"""A run of 0.1.0 that learned from scrambled images keeps them, and its new models play the true game."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ppo_jax as pj
from bench import unity_game
from bench.unity_sensors import Package, Picture
from ppo_jax.__main__ import main
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.inference.env_config import env_settings
from ppo_jax.run import directory
from ppo_jax.training import transfer
from ppo_jax.training.plan import RunPlan
from tests.compatibility.test_stored_runs import FIXTURES, stored_config
from tests.envs import opening

PACKAGE = Package("3.0.0")
PICTURES = [Picture("camera", cue, False, False) for cue in range(3)]
SCRAMBLED = np.float32([np.reshape(x.sent(PACKAGE).floats, (3, 20, 20)) for x in PICTURES])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / "format-1-scrambled.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    unity_game.write_build(Path())


def gap_in_the_game(model):
    """Returns how far a model's moves in the game are from those of the run's policy in training."""
    rest, masks = np.zeros((3, 2)), np.ones((3, 3))
    fed = {"obs_0": [x.fed(PACKAGE) for x in PICTURES], "obs_1": rest, "action_masks": masks}
    in_game = Session(Path(model)).run(fed)["deterministic_continuous_actions"]
    trained = Session(Path("run/policy.onnx")).run({"obs.0": SCRAMBLED, "obs.1": rest, "action_mask": masks})
    return np.abs(in_game - trained["action.continuous"]).max()


def test_it_resumes_on_the_same_images_and_says_so_and_its_model_then_plays(capsys):
    assert gap_in_the_game("run/policy.unity.onnx") > 1e-3
    assert pj.Trainer(None, stored_config("run"), "run").run().status == "finished"
    assert "reads the game's images as ppo_jax 0.1.0 did" in capsys.readouterr().err
    assert gap_in_the_game("run/policy.unity.onnx") < 1e-5


def test_an_export_asks_for_the_package(capsys):
    export = ["export", "run", "--profile", "unity", "-o", "again.onnx"]
    assert main(export) == 2 and "--unity-package" in capsys.readouterr().err
    assert main([*export, "--unity-package", "3.0.0"]) == 0 and gap_in_the_game("again.onnx") < 1e-5


def test_the_run_and_its_model_alone_are_played_on_the_same_images():
    policy = pj.load_policy(model := shutil.copy("run/policy.onnx", "copy.onnx"))
    overrides = ["env.kwargs.arguments=[--package, 3.0.0, --camera, --uncompressed]"]
    assert env_settings(model, policy, "unity:Seek.x86_64", overrides).kwargs["raw_images"]
    with opening.for_playing(**env_settings("run", policy, None).model_dump()) as env:
        assert (env.buffers["Seeker"].obs["obs.0"][0] == SCRAMBLED).all((1, 2, 3)).any()


def test_its_weights_go_only_into_a_run_that_sees_the_same_images():
    checkpoint = directory.find_checkpoint("run")
    exporters = {"Seeker": OnnxExporter.from_checkpoint(checkpoint, "Seeker")}
    plan = RunPlan(checkpoint.config(), init_checkpoint=checkpoint)
    with pytest.raises(pj.UsageError, match=r"other images.*env\.kwargs\.raw_images=true"):
        transfer.first_weights(plan, pj.Config(env={"id": "unity:editor"}), exporters)
    assert list(transfer.first_weights(plan, checkpoint.config(), exporters).weights) == ["Seeker"]
