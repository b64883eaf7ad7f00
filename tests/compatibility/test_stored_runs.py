"""Runs that a release stored open, export and resume to the results that the release gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import ppo_jax as pj
from ppo_jax.__main__ import main
from tests.training import small

ARCHIVE = Path(__file__).parents[1] / "fixtures/format-1-runs.zip"
SINGLE_RUNS = [
    *("images", "behaviors", "self-play", "gymnasium"),
    *("acrobot", "pendulum", "mountaincar", "mountaincar-continuous"),
]
SWEEP = ["sweep/seed-0", "sweep/seed-1"]
CLOSE = {"rel": 2e-3, "abs": 2e-5}  # another CPU or jax rounds differently


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


def stored_config(run):
    """Returns the settings as the script that made the run gave them, with paths relative to its folder."""
    return pj.Config(**yaml.safe_load(Path(run, "config.yaml").read_text()))


def outputs(model):
    """Returns what a model computes for fixed inputs, apart from what it samples."""
    policy = pj.load_policy(model)
    policy.observation_space.seed(0)
    mask = np.ones(policy.inputs["action_mask"], bool) if "action_mask" in policy.inputs else None
    steps = [policy.outputs(policy.observation_space.sample(), mask) for _ in range(4)]
    return {name: np.stack([step[name] for step in steps]) for name in steps[0] if "sampled" not in name}


def assert_same_model(model, expected):
    actual, expected = outputs(model), outputs(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name] == pytest.approx(expected[name], **CLOSE), name


def assert_finished_as_the_release_did(run):
    expected = Path("expected", run)
    for log in expected.glob("*.jsonl"):
        for row, wanted in zip(small.rows(run, log.name), small.rows(expected, log.name), strict=True):
            for key, value in wanted.items():  # None where no episode has ended
                assert row[key] == (None if value is None else pytest.approx(value, **CLOSE)), key
    models = list(expected.glob("*.onnx"))
    assert models and len(small.rows(run)) == 6
    for model in models:
        assert_same_model(run / model.name, model)


def test_every_stored_run_is_tested():
    assert json.loads(Path("runs.json").read_text()) == SINGLE_RUNS + SWEEP


@pytest.mark.parametrize("run", [Path(name) for name in SINGLE_RUNS], ids=str)
def test_a_run_opens_exports_and_resumes(run, capsys):
    assert main(["status", str(run)]) == 0 and "continue from step 192" in capsys.readouterr().out
    for folder in (run / "exports").iterdir():
        assert main(["export", str(run), "--behavior", folder.name, "-o", "again.onnx"]) == 0
        assert_same_model("again.onnx", folder / "latest.onnx")
    assert pj.Trainer(None, stored_config(run), run).run().status == "finished"
    warnings = capsys.readouterr().err
    assert "has changed" not in warnings and "have changed" not in warnings and "Replaying" not in warnings
    assert_finished_as_the_release_did(run)


def test_a_sweep_resumes_in_one_program(capsys):
    results = pj.train_together({run: stored_config(run) for run in SWEEP})
    assert "in 1 program" in capsys.readouterr().out
    for result in results:
        assert result.status == "finished"
        assert_finished_as_the_release_did(result.run_dir)
