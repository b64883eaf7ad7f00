"""These tests score, record and compare a run's model, and limit what a bare model may make us import."""

import json
import shutil
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import onnx
import pytest
from PIL import Image

import ppo_jax as pj
from bench import scores
from ppo_jax import evaluate
from ppo_jax.utils.intervals import confidence_half_width


@pytest.fixture
def report(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert evaluate.main([*map(str, words), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_the_default_run_solves_gymnasiums_cartpole_with_onnxruntime_alone(cartpole_run):
    assert scores.score(cartpole_run / "policy.onnx", "CartPole-v1", episodes=20)[0] >= 495


def test_the_forager_fetches_and_returns(forager_run, report):
    result = report(forager_run, "--episodes", 20)
    assert result["env/deliveries"] >= 8
    low, high = result["confidence_interval"]
    assert low < result["episode_return"] < high


def test_memory_solves_what_a_feed_forward_policy_cannot(recall_run, trained, report):
    forgetful = trained("forgetful", "envs/recall.yaml", "network.memory=null")
    assert report(recall_run)["episode_return"] == 1
    assert report(forgetful)["episode_return"] < 0.45


def test_the_interval_is_students():
    # Mean 5, standard error 1, and t(0.975, 4 degrees) = 2.776 from a printed table.
    assert confidence_half_width(np.array([2.0, 4, 5, 6, 8])) == pytest.approx(2.776, abs=1e-3)


def test_a_bare_model_plays_in_its_own_env_in_another_and_with_other_params(cartpole_run, report):
    model = cartpole_run / "policy.onnx"
    assert report(model, "--episodes", 3)["episode_return"] == 500
    assert report(model, "--episodes", 2, "--env", "gymnasium:CartPole-v1")["episode_return"] == 500
    assert report(model, "--episodes", 3, "env.params.force=0")["episode_return"] < 100
    assert evaluate.main([str(model), "--env", "Pendulum-v1"]) == 2


@pytest.mark.parametrize("run", ["recall_run", "taxi_run"])
def test_a_model_agrees_with_its_checkpoint_over_whole_episodes(run, request, report):
    result = report(request.getfixturevalue(run), "--compare", "--episodes", 3)["compare"]
    assert result["first_difference"] is None and result["largest_error"] < 1e-5
    assert result["model_return"] == result["checkpoint_return"]


def test_compare_finds_a_model_that_was_tampered_with(cartpole_copy, report):
    model = onnx.load(path := cartpole_copy / "policy.onnx")
    weights = next(x for x in model.graph.initializer if list(x.dims) == [64, 64])
    weights.CopyFrom(onnx.numpy_helper.from_array(1.01 * onnx.numpy_helper.to_array(weights), weights.name))
    onnx.save(model, path)
    first = report(path, "--compare", "--episodes", 1, status=1)["compare"]["first_difference"]
    assert first["episode"] == 0 and "is off by" in first["cause"]


def test_videos_last_as_long_as_their_episode(forager_run, tmp_path, report):
    for name in ("a.gif", "-b c.mp4"):
        report(forager_run, "env.max_episode_steps=19", "--episodes", 1, f"--video={tmp_path / name}")
    gif = Image.open(tmp_path / "a.gif")
    assert (gif.n_frames, gif.info["duration"], gif.size) == (20, 100, (600, 400))
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "-b c.mp4")[0] == 20


@pytest.mark.parametrize("key", ["env_id", "env_wrappers"])
def test_a_bare_model_never_runs_the_code_that_it_names(cartpole_run, tmp_path, monkeypatch, capsys, key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    model = onnx.load(cartpole_run / "policy.onnx")
    entries = {entry.key: entry.value for entry in model.metadata_props}
    named = {"env_id": "gymnasium:planted:Env-v0", "env_wrappers": '["planted:Wrapper"]'}
    onnx.helper.set_model_props(model, entries | {key: named[key]})
    onnx.save(model, "model.onnx")
    assert evaluate.main(["model.onnx"]) == 2
    assert "If you trust that code" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_loading_a_model_or_asking_for_help_does_not_import_jax(cartpole_run):
    script = f"""
import contextlib, sys, ppo_jax, ppo_jax.__main__ as cli
assert ppo_jax.load_policy({str(cartpole_run / "policy.onnx")!r})([0, 0, 0.1, 0.5]) == 1
for name in cli._COMMANDS:
    with contextlib.suppress(SystemExit):
        cli.main([name, "--help"])
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_checkpoint_without_a_model_is_exported_on_the_fly(cartpole_copy):
    expected = pj.load_policy(cartpole_copy, "best").outputs(np.ones(4))["value"]
    shutil.rmtree(cartpole_copy / "exports")
    assert pj.load_policy(cartpole_copy, "best").outputs(np.ones(4))["value"] == expected
    assert not (cartpole_copy / "exports").exists()
