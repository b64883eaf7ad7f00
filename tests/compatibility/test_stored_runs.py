"""Runs that a release stored open, export and resume to the results that the release gave.

A vector env, an exclusive env or a game starts new episodes on resume. Such runs need only restore the rest.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from orbax.checkpoint import v1 as ocp

import ppo_jax as pj
from bench import unity_game
from ppo_jax.__main__ import main
from tests.training import small

FIXTURES = Path(__file__).parents[1] / "fixtures"
SINGLE_RUNS = [
    *("images", "behaviors", "self-play", "gymnasium"),
    *("acrobot", "pendulum", "mountaincar", "mountaincar-continuous"),
]
SWEEP = ["sweep/seed-0", "sweep/seed-1"]
NETWORKS = ["small", "nature", "gru-separate", "gru-shared", "lstm-separate", "lstm-shared"]
EXACT = ["pettingzoo", "pettingzoo-self-play", "worker", "signals", "muon", "native"]
NEW_EPISODES = ["next-step", "same-step", "vector-id", "sb3", "exclusive", "game", "game-self-play"]
ARCHIVES = {
    "format-1-runs.zip": SINGLE_RUNS + SWEEP,
    "format-1-networks.tar.xz": NETWORKS,
    "format-1-envs.tar.xz": EXACT + NEW_EPISODES,
    "format-1-masks.tar.xz": ["missed-masks"],
}
BATCH, HALFWAY, TOTAL_STEPS = 64, 192, 384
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
        unity_game.write_build(Path())

    return enter_project


def stored_config(run, **changes):
    """Returns the settings as the script that made the run gave them, with paths relative to its folder."""
    return pj.Config(**yaml.safe_load(Path(run, "config.yaml").read_text()) | changes)


def arrays(run):
    """Returns the named arrays of a run's newest checkpoint."""
    newest = max((run / "checkpoints").iterdir(), key=lambda path: int(path.name))
    return ocp.load_checkpointables(newest.absolute(), {"state": None})["state"]


def named(state, part):
    names = [name for name in state if part in name]
    assert names, f"no array has {part} in its name"
    return names


def outputs(model):
    """Returns what a model computes for fixed inputs, apart from what it samples."""
    policy = pj.load_policy(model)
    policy.observation_space.seed(0)
    mask = np.ones(policy.inputs["action_mask"], bool) if "action_mask" in policy.inputs else None
    steps = [policy.outputs(policy.observation_space.sample(), mask) for _ in range(4)]
    return {name: np.stack([step[name] for step in steps]) for name in steps[0] if "sampled" not in name}


def unity_outputs(model):
    """Returns what a model in ML-Agents' format computes for fixed inputs, apart from what it samples."""
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    inputs = {x.name: random.random((4, *x.shape[1:]), np.float32) for x in session.get_inputs()}
    inputs["action_masks"] = np.ones_like(inputs["action_masks"])
    names = [x.name for x in session.get_outputs() if x.name.startswith("deterministic") or "shape" in x.name]
    results = dict(zip(names, session.run(names, inputs | blank_memory(inputs)), strict=True))
    if "recurrent_in" in inputs:  # the second step reads what the first has kept, whose size may differ
        (inputs["recurrent_in"],) = session.run(["recurrent_out"], inputs | blank_memory(inputs))
        results |= {f"{name} again": x for name, x in zip(names, session.run(names, inputs), strict=True)}
    return results


def blank_memory(inputs):
    return {name: np.zeros_like(x) for name, x in inputs.items() if name == "recurrent_in"}


def assert_same_model(model, expected, outputs_of=outputs):
    actual, expected = outputs_of(model), outputs_of(expected)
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
        export = ["export", str(run), "--behavior", folder.name, "-o", "again.onnx"]
        assert main(export) == 0
        assert_same_model("again.onnx", folder / "latest.onnx")
        if (folder / "best.onnx").exists():
            assert main([*export, "--step", "best"]) == 0
            assert_same_model("again.onnx", folder / "best.onnx")
        if (folder / "unity").exists():
            assert main([*export, "--profile", "unity"]) == 0
            assert_same_model("again.onnx", folder / "unity" / f"step-{HALFWAY}.onnx", unity_outputs)


def finish(run, capsys, **changes):
    """Trains a run to its end. Nothing that it depends on has changed, so no warning may say so."""
    result = pj.Trainer(None, stored_config(run, **changes), run).run()
    assert result.status == "finished"
    warnings = capsys.readouterr().err
    for words in ("has changed", "have changed", "Replaying", "differs from the env", "was not compared"):
        assert words not in warnings
    return result


def assert_resumes(run, capsys, **changes):
    finish(run, capsys, **changes)
    assert_finished_as_the_release_did(run)


def test_every_stored_run_is_tested(unpacked):
    for archive, runs in ARCHIVES.items():
        assert json.loads((unpacked / archive / "runs.json").read_text()) == runs


@pytest.mark.parametrize("run", [Path(name) for name in SINGLE_RUNS + EXACT], ids=str)
def test_a_run_opens_exports_and_resumes(run, enter, capsys):
    enter(run)
    kernels = small.record(run)["kernels"]
    assert_opens_and_exports(run, capsys)
    assert_resumes(run, capsys)
    assert small.record(run)["kernels"] == kernels


@pytest.mark.parametrize("run", [Path(name) for name in NEW_EPISODES], ids=str)
def test_a_run_that_starts_new_episodes_opens_exports_and_continues_its_curve(run, enter, capsys):
    enter(run)
    assert_opens_and_exports(run, capsys)
    logs = {path: path.read_text() for path in run.glob("*.jsonl")}
    stored, evaluations = small.rows(run), small.rows(run, "eval.jsonl")
    models = {path: path.read_bytes() for path in run.glob("policy*.onnx")}

    assert finish(run, capsys).step >= TOTAL_STEPS

    for path, text in logs.items():
        assert path.read_text().startswith(text), path
    for path, model in models.items():
        assert path.read_bytes() != model, path
    rows = small.rows(run)
    last, first_new = stored[-1], rows[len(stored)]
    assert last["step"] == HALFWAY < first_new["step"] <= HALFWAY + 2 * BATCH
    assert rows[-1]["step"] >= TOTAL_STEPS
    assert first_new["iteration"] == last["iteration"] + 1
    assert first_new.get("lesson") == last.get("lesson")  # the last of three, so two ahead of a new run
    rate = "Seeker/learning_rate" if run.name == "game" else "learning_rate"
    assert 0 < first_new[rate] < last[rate]  # the linear schedule goes on
    if evaluations:
        assert small.rows(run, "eval.jsonl")[-1]["step"] >= TOTAL_STEPS
        assert all((folder / "best.onnx").exists() for folder in (run / "exports").iterdir())


@pytest.mark.parametrize("run", [Path(name) for name in NEW_EPISODES], ids=str)
def test_a_run_that_starts_new_episodes_restores_its_state(run, enter):
    """One more iteration at a learning rate of 0 keeps the weights, and adds to what accumulates."""
    enter(run)
    settings, before, last_row = stored_config(run).model_dump(), arrays(run), small.rows(run)[-1]
    changes = {"ppo": stored_config(run).ppo.model_dump(exclude_unset=True) | {"learning_rate": 0}}
    if settings["self_play"]:  # only games against a snapshot are rated
        changes["self_play"] = settings["self_play"] | {"latest_share": 1}

    pj.Trainer(None, stored_config(run, **changes), run, allow_changes=True, stop_at_step=HALFWAY + 1).run()

    after = arrays(run)
    for name in named(before, ".weights.params."):
        np.testing.assert_array_equal(after[name], before[name], name)
    # Counted from 0, one iteration would stay below the stored three. A rare behavior may have had no turn.
    for part in (".weights.obs_moments.", ".weights.return_moments.", ".adam."):
        gains = [after[name] - before[name] for name in named(before, part) if name.endswith(".count")]
        assert min(gains) >= 0 and max(gains) > 0, part
    for name in named(before, ".adam.nu"):  # which falls by at most 0.1% in each of a few updates
        assert np.all(after[name] >= 0.98 * before[name]), name
    if settings["self_play"]:
        assert small.rows(run)[-1]["elo"] == pytest.approx(last_row["elo"], abs=1e-3)
        assert last_row["elo"] != pytest.approx(1200, abs=1e-2)  # where a new run starts
        for name in (*named(before, "league.pool."), "league.ratings"):  # two snapshots had been taken
            np.testing.assert_array_equal(after[name][:2], before[name][:2], name)


def test_a_run_whose_masks_were_missed_continues_with_them(enter, capsys):
    enter(run := Path("missed-masks"))
    assert_opens_and_exports(run, capsys)
    assert "action_mask" not in pj.load_policy(run).inputs

    pj.Trainer(None, stored_config(run), run).run()

    assert "has ignored the env's action masks so far" in capsys.readouterr().err
    returns = [row["episode_return"] for row in small.rows(run)]
    assert max(returns[:3]) < 0.5 and returns[3:] == [1, 1, 1]
    assert "action_mask" in pj.load_policy(run).inputs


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
