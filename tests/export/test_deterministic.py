"""These tests export a model with `--deterministic`, from a run that samples, and play it."""

import json

import numpy as np
import onnx
import pytest

import ppo_jax as pj
from export.python import play
from ppo_jax import evaluate
from ppo_jax.diagnose.__main__ import main as diagnose
from ppo_jax.export.__main__ import main as export
from tests.training import small
from tests.watch.serving import control, viewer, wait_for

REFUSAL = "exported with --deterministic, so it cannot sample"


def test_it_has_no_random_operator_and_plays_but_refuses_to_sample(run, capsys):
    before, full = small.contents(run), pj.load_policy(run)
    assert export([str(run), "--deterministic"]) == 0
    assert "was scored with sampled actions" in capsys.readouterr().err
    (name,) = small.contents(run).keys() - before.keys()
    assert str(name).endswith(f"step-{full.step}.deterministic.onnx")
    policy, obs = pj.load_policy(model := run / name), np.random.default_rng(0).normal(0, 0.1, (16, 4))

    assert not [node for node in onnx.load(model).graph.node if "Random" in node.op_type]
    assert list(policy.outputs(obs)) == [name for name in full.outputs(obs) if name != "sampled_action"]
    assert full.sample and (policy.metadata["sample"], policy.metadata["deterministic"]) == ("false", "true")
    np.testing.assert_array_equal(policy(obs), full(obs, sample=False))
    with pytest.raises(pj.UsageError, match=REFUSAL):
        policy(obs, sample=True)

    reports = []
    for words in ([model], [run, "--no-sample"]):
        assert evaluate.main([*map(str, words), "--episodes", "2", "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out)["episode_return"])
    assert reports[0] == reports[1]
    assert evaluate.main([str(model), "--episodes", "1", "--compare"]) == 0
    assert evaluate.main([str(model), "--episodes", "1", "--sample"]) == 2
    assert REFUSAL in capsys.readouterr().err

    assert diagnose([str(model), "--env", "CartPole-v1", "--episodes", "2"]) in (0, 1)
    assert "with the most likely actions." in capsys.readouterr().out
    with pytest.raises(ValueError, match=REFUSAL):
        play.Policy(str(model), sample=True)

    with viewer(model) as url:
        control(url, sample=True)
        wait_for(url, lambda state: REFUSAL in (state["error"] or ""))
        frame = control(url, sample=None)["frame"]
        wait_for(url, lambda state: state["frame"] > frame + 1 and not state["error"])


def test_it_keeps_a_score_only_of_the_most_likely_actions(unbroken, cartpole_run, tmp_path):
    words = ["--deterministic", "--lean", "-o", str(model := tmp_path / "model.onnx")]
    for source, was_sampled in ((unbroken, True), (cartpole_run, False)):
        score = pj.load_policy(source).metadata["score"]
        assert json.loads(score)["sampled"] == was_sampled and export([str(source), *words]) == 0
        assert pj.load_policy(model).metadata.get("score") == (None if was_sampled else score)
