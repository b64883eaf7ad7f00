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

FIXTURES = Path(__file__).parents[1] / "fixtures"
SINGLE_RUNS = [
    *("images", "behaviors", "self-play", "gymnasium"),
    *("acrobot", "pendulum", "mountaincar", "mountaincar-continuous"),
]
SWEEP = ["sweep/seed-0", "sweep/seed-1"]
NETWORKS = ["small", "nature", "gru-separate", "gru-shared", "lstm-separate", "lstm-shared"]
ARCHIVES = {"format-1-runs.zip": SINGLE_RUNS + SWEEP, "format-1-networks.tar.xz": NETWORKS}
# The `kernels` that the stored networks resume with, and the backend that must then train them.
KERNELS = [
    ("auto", "xla"),  # the release trained them on XLA, and a run keeps its backend
    ("native", "native"),
]
CLOSE = {"rel": 2e-3, "abs": 2e-5}  # another CPU or jax rounds differently


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in ARCHIVES:
        shutil.unpack_archive(FIXTURES / archive, folder / archive)
    return folder


@pytest.fixture
def enter(unpacked, tmp_path, monkeypatch):
    """Returns a function that changes into a copy of the project which holds a run."""

    def enter_project(run):
        (archive,) = (archive for archive, runs in ARCHIVES.items() if str(run) in runs)
        monkeypatch.chdir(shutil.copytree(unpacked / archive, tmp_path / "project"))

    return enter_project


def stored_config(run, **changes):
    """Returns the settings as the script that made the run gave them, with paths relative to its folder."""
    return pj.Config(**yaml.safe_load(Path(run, "config.yaml").read_text()) | changes)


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


def assert_opens_and_exports(run, capsys):
    assert main(["status", str(run)]) == 0 and "continue from step 192" in capsys.readouterr().out
    for folder in (run / "exports").iterdir():
        assert main(["export", str(run), "--behavior", folder.name, "-o", "again.onnx"]) == 0
        assert_same_model("again.onnx", folder / "latest.onnx")


def assert_resumes(run, capsys, **changes):
    assert pj.Trainer(None, stored_config(run, **changes), run).run().status == "finished"
    warnings = capsys.readouterr().err
    assert "has changed" not in warnings and "have changed" not in warnings and "Replaying" not in warnings
    assert_finished_as_the_release_did(run)


def test_every_stored_run_is_tested(unpacked):
    for archive, runs in ARCHIVES.items():
        assert json.loads((unpacked / archive / "runs.json").read_text()) == runs


@pytest.mark.parametrize("run", [Path(name) for name in SINGLE_RUNS], ids=str)
def test_a_run_opens_exports_and_resumes(run, enter, capsys):
    enter(run)
    assert_opens_and_exports(run, capsys)
    assert_resumes(run, capsys)


@pytest.mark.parametrize("run", [Path(name) for name in NETWORKS], ids=str)
@pytest.mark.parametrize(("kernels", "backend"), KERNELS)
def test_a_network_opens_exports_and_resumes(run, kernels, backend, enter, capsys):
    enter(run)
    if kernels == "auto":  # neither step uses the kernels
        assert_opens_and_exports(run, capsys)
    assert_resumes(run, capsys, kernels=kernels)
    assert small.record(run)["kernels"] == backend


def test_a_sweep_resumes_in_one_program(enter, capsys):
    enter(SWEEP[0])
    results = pj.train_together({run: stored_config(run) for run in SWEEP})
    assert "in 1 program" in capsys.readouterr().out
    for result in results:
        assert result.status == "finished"
        assert_finished_as_the_release_did(result.run_dir)
