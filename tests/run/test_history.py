"""These tests check the models that a run keeps from its whole course."""

import numpy as np
import pytest
from PIL import Image

import ppo_jax as pj
from ppo_jax import evaluate
from ppo_jax.run import history
from tests.training import fake, small
from tests.training.small import BATCH

SETTINGS = {"export": {"history": 4}}
STEPS = [BATCH * iteration for iteration in (1, 3, 11, 24)]  # 24 times 1/64, 8/64, 27/64 and 1, rounded up


def models(run):
    return {step: x.read_bytes() for step, x in history.models_in(run / "exports/agent/history").items()}


def test_it_is_the_same_after_a_kill_a_move_to_another_machine_and_a_branch(tmp_path):
    fake.train(whole := tmp_path / "whole", SETTINGS)
    assert list(models(whole)) == STEPS and not set(STEPS[:2]) & set(small.steps(whole))

    mirrored = SETTINGS | {"checkpoint": {"mirror": (tmp_path / "mirror").as_uri()}}
    fake.train(first := tmp_path / "first", mirrored, stop_at_step=3 * BATCH)
    weights, obs = pj.load_policy(first), np.float32([0.1, 0.2, 0, 0])
    np.testing.assert_equal(
        weights.outputs(obs)["value"], pj.load_policy(whole, 3 * BATCH).outputs(obs)["value"]
    )
    fake.train(moved := tmp_path / "moved", mirrored, stop_at_step=12 * BATCH)
    fake.train(branch := tmp_path / "branch", SETTINGS, resume_from=moved)
    (moved / f"exports/agent/history/step-{13 * BATCH}.onnx").write_text("from beyond the last checkpoint")
    fake.train(moved, mirrored)
    assert models(moved) == models(branch) == models(whole)


def test_it_is_thinned_where_it_is_densest_to_its_count_and_its_limit_of_disk(tmp_path, monkeypatch):
    for step in (1, 8, 27, 30, 64, 125):
        (tmp_path / f"step-{step}.onnx").write_bytes(bytes(10))
    history.thin_out(tmp_path, 5)
    assert list(history.models_in(tmp_path)) == [1, 8, 27, 64, 125]
    monkeypatch.setattr(history, "MAX_BYTES", 25)
    history.thin_out(tmp_path, 5)
    assert list(history.models_in(tmp_path)) == [1, 125]


@pytest.mark.parametrize(("last", "expected"), [(2, [1, 2]), (8000, [n**3 for n in range(1, 21)])])
def test_its_iterations(last, expected):
    assert history.iterations(last, 20) == expected


def test_a_video_shows_three_stages_side_by_side(cartpole_run, halfway, tmp_path, capsys):
    words = ["env.max_episode_steps=20", "--episodes", "1", "--video"]
    for name, flags in (("one.gif", []), ("three.gif", ["--side-by-side"])):
        assert evaluate.main([str(cartpole_run), *words, str(tmp_path / name), *flags]) == 0
    with Image.open(tmp_path / "one.gif") as one, Image.open(tmp_path / "three.gif") as three:
        assert three.width == 3 * one.width + 8 and three.n_frames == 21
    assert evaluate.main([str(halfway), *words, str(tmp_path / "no.gif"), "--side-by-side"]) == 2
    assert "no two models in its history" in capsys.readouterr().err


def test_a_model_too_large_for_a_history_is_no_cause_for_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(history, "MAX_BYTES", 1)
    fake.train(tmp_path, SETTINGS, stop_at_step=1)
    said = capsys.readouterr()
    assert "only checkpoints get models" in said.out and not said.err and not models(tmp_path)
