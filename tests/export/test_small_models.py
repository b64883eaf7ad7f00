"""These tests export models with `--lean` and `--weights`, and use them wherever a model is taken."""

import contextlib
import functools
import io
import json
import re
import shutil

import gymnasium
import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from export.python import play
from ppo_jax import evaluate, spaces
from ppo_jax.diagnose.__main__ import main as diagnose
from ppo_jax.export import quantization, rounding, verify
from ppo_jax.export.__main__ import main as export
from ppo_jax.export.exporter import VERIFIED_ROWS, OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.export.variant import FULL, Variant
from ppo_jax.inference.return_cost import ReturnCost
from ppo_jax.policy.policy import Weights
from ppo_jax.watch.models import ModelIndex
from tests.export.test_consumers import in_javascript, needs_node
from tests.policy.cases import ACTIONS, random_weights
from tests.training import small

STEP = 13 * small.BATCH
LEAN_INT8 = Variant(lean=True, weights="int8")


@functools.cache
def exporter_of(variant, profile="default"):
    spec = spaces.BehaviorSpec(Box(-np.inf, np.inf, (4,)), ACTIONS["hybrid"])
    network = {"hidden": [64], "memory": {"cell": "gru", "size": 32}}
    return OnnxExporter("agent", spec, pj.Config(network=network, export={"profile": profile}), variant)


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    inputs = {
        "obs": 20 * rng.standard_normal((VERIFIED_ROWS, 4)),
        "memory": rng.uniform(-1, 1, (VERIFIED_ROWS, 64)),
    }
    return random_weights(exporter_of(FULL).policy, rng), {name: np.float32(x) for name, x in inputs.items()}


def written(template, weights):
    template.write(file := io.BytesIO(), weights)
    return file.getvalue()


def model_of(variant, weights):
    exporter = exporter_of(variant)
    return written(exporter._template, exporter.stored_weights(weights))


def tensors(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load_from_string(model).graph.initializer}


def with_head(weights, kernel):
    head = weights.params["actor_head"] | {"kernel": kernel}
    return weights._replace(params=weights.params | {"actor_head": head})


def test_a_lean_model_acts_as_the_full_one_with_none_of_the_critics_weights(case):
    (weights, inputs), lean = case, Variant(lean=True)
    models = [model_of(variant, weights) for variant in (FULL, lean)]
    unity = written(exporter_of(lean, "unity")._engine_model("unity").template, weights)
    assert [any("critic" in name for name in tensors(m)) for m in (*models, unity)] == [True, False, False]
    sessions, memories = [Session(model) for model in models], [np.zeros((VERIFIED_ROWS, 64))] * 2
    for step in range(5):
        obs = np.roll(inputs["obs"], step, 0)
        full, actor = (s.run({"obs": obs, "memory": m}) for s, m in zip(sessions, memories, strict=True))
        assert actor.keys() == full.keys() - {"value"}
        for name in ("action_probs", "action.move", "action.use.0"):
            assert_allclose(actor[name], full[name], atol=1e-6)
        memories = [full["next_memory"], actor["next_memory"]]
    assert memories[0][:, 32:].all() and not memories[1][:, 32:].any()


def test_int8_has_a_scale_for_each_output_and_vectors_stay():
    kernel, bias = np.float32([[1.27, 0, -254], [-0.5, 0, 7.1]]), np.float32([0.1234567, 0, 1])
    stored = quantization.quantize(Weights({"kernel": kernel, "bias": bias}, {}, None), "int8")
    assert_array_equal(stored.params["kernel"].values, [[127, 0, -127], [-50, 0, 4]])
    restored = quantization.dequantize(stored).params
    assert_allclose(restored["kernel"], [[1.27, 0, -254], [-0.5, 0, 8]], rtol=1e-6)
    assert_array_equal(restored["bias"], bias)


@pytest.mark.parametrize(
    ("variant", "bytes_each", "errors"),
    [(Variant(weights="float16"), 2, (1e-5, 1e-3)), (LEAN_INT8, 1, (1e-3, 3e-2))],
)
def test_rounded_weights_are_stored_small_and_pass(case, variant, bytes_each, errors):
    (weights, inputs), exporter = case, exporter_of(variant)
    onnx.checker.check_model(model := model_of(variant, weights), full_check=True)
    matrices = [x for name, x in tensors(model).items() if name.startswith("params") and x.ndim > 1]
    assert {x.itemsize for x in matrices} == {bytes_each}
    measured = exporter.check_rounded(Session(model).run, weights, exporter.stored_weights(weights), inputs)
    assert errors[0] < measured["mean_error"] < measured["parity_error"] < errors[1]


def test_a_model_that_is_one_step_off_its_stored_weights_fails(case, monkeypatch):
    monkeypatch.setattr(rounding, "SAMPLES", 4)  # a failure draws them all, which takes seconds
    (weights, inputs), exporter = case, exporter_of(LEAN_INT8)
    stored = exporter.stored_weights(weights)
    kernel = stored.params["actor_head"]["kernel"]
    values = kernel.values.copy()
    values[0, 0] -= np.sign(values[0, 0])
    wrong = Session(written(exporter._template, with_head(stored, kernel._replace(values=values))))
    with pytest.raises(verify.WrongModel, match="is off by"):
        exporter.check_rounded(wrong.run, weights, stored, inputs)


def test_weights_that_do_not_survive_rounding_are_refused(case):
    (weights, inputs), exporter = case, exporter_of(LEAN_INT8)
    # A unit that is always 0 has outgoing weights so large that all others round to 0.
    layer, kernel = weights.params["actor"]["dense_0"], weights.params["actor_head"]["kernel"].copy()
    silenced = {name: x * np.float32(np.arange(64) > 0) for name, x in layer.items()}
    kernel[0] = 1e5
    weights = with_head(weights._replace(params=weights.params | {"actor": {"dense_0": silenced}}), kernel)
    run = Session(model_of(LEAN_INT8, weights)).run
    with pytest.raises(verify.WrongModel, match=r"on average, and 0\.05 is allowed\. Use --weights float16"):
        exporter.check_rounded(run, weights, exporter.stored_weights(weights), inputs)
    with pytest.raises(pj.UsageError, match=r"actor_head\.kernel reaches 100000"):
        quantization.check_range(weights, "float16")


def test_the_cost_has_the_interval_of_the_paired_differences():
    # The differences have a mean of -5 and a standard error of 1, and t(0.975, 4 degrees) is 2.776.
    full = np.array([100.0, 200, 300, 400, 500])
    assert ReturnCost(full - [2, 4, 5, 6, 8], full, sampled=False).as_text() == (
        "Mean return over 5 episodes on the same seeds: 295, against 300 in float32: "
        "a change of -5 (95% interval -7.78 to -2.22)."
    )


@pytest.fixture(scope="module")
def exported(halfway, tmp_path_factory):
    """A run in which a lean int8 model and a lean one were exported, and what the first command printed."""
    run = shutil.copytree(halfway, tmp_path_factory.mktemp("small") / "run")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert export([str(run), "--lean", "--weights", "int8", "--episodes", "4"]) == 0
    assert export([str(run), "--lean"]) == 0
    models = [run / f"exports/agent/step-{STEP}.{name}.onnx" for name in ("lean.int8", "lean")]
    return run, *models, printed.getvalue()


def test_the_command_adds_marked_files_and_reports_what_evaluate_measures(exported, halfway, capsys):
    run, int8, lean, printed = exported
    added = {name: data for name, data in small.contents(run).items() if run / name not in (int8, lean)}
    assert added == small.contents(halfway)
    metadata = [pj.load_policy(model).metadata for model in (int8, lean, run)]
    marks = [(entries.get("lean"), entries.get("weights"), "statistics" in entries) for entries in metadata]
    assert marks == [("true", "int8", False), ("true", None, False), (None, None, True)]

    returns = re.search(r"4 episodes on the same seeds, with sampled actions: (\S+), against (\S+) ", printed)
    for source, reported in zip((int8, run), returns.groups(), strict=True):
        capsys.readouterr()
        assert evaluate.main([str(source), "--episodes", "4", "--sample", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["episode_return"] == pytest.approx(
            float(reported), abs=0.01
        )


def test_the_viewer_and_the_python_consumer_take_it(exported):
    run, int8, *_ = exported
    assert [model.step for model in ModelIndex(str(run), None).models] == small.steps(run)
    listing, obs = ModelIndex(str(int8), None), np.float32([[0, 0, 0.2, 2], [0, 0, -0.2, -2]])
    assert_array_equal(listing.load(listing.find("latest"))(obs, sample=False), [1, 0])
    assert [play.Policy(int8, False).act(row, gymnasium.spaces.Discrete(2)) for row in obs] == [1, 0]


def test_without_its_env_the_model_is_written_all_the_same(halfway, tmp_path, capsys):
    words = [
        str(halfway),
        "--weights",
        "float16",
        "--env",
        "absent.py:Env",
        "-o",
        str(tmp_path / "half.onnx"),
    ]
    assert export(words) == 0
    assert re.search("its cost in return was not measured.*absent.py", capsys.readouterr().err)
    assert "value" in pj.load_policy(tmp_path / "half.onnx").outputs(np.zeros(4))


@needs_node
def test_javascript_takes_both_types(exported, tmp_path):
    assert (
        export([str(exported[0]), "--weights", "float16", "--episodes", "0", "-o", f"{tmp_path}/a.onnx"]) == 0
    )
    body = """
for (const model of given) {
  const policy = await Policy.load(readFileSync(model), { sample: false });
  for (const sign of [1, -1]) answers.push((await policy.act({ obs: [0, 0, 0.2 * sign, 2 * sign] })).action);
}"""
    assert in_javascript(body, exported[1], tmp_path / "a.onnx") == [1, 0, 1, 0]


def test_compare_and_diagnose_say_what_they_cannot_do(exported, capsys):
    _, int8, lean, _ = exported
    for main, words, status, messages in (
        (evaluate.main, [int8, "--compare"], 2, ["--compare cannot check"]),
        (evaluate.main, [lean, "--compare"], 0, ["checks its actor alone", "They agree at every step"]),
        (diagnose, [lean, "--observations", "any.csv"], 2, ["is lean, so it has no statistics"]),
        (diagnose, [int8, "env.params.gravity=5"], 1, ["int8 weights", "were not compared", "gravity is 5"]),
    ):
        capsys.readouterr()
        assert main([*map(str, words), "--episodes", "2"]) == status
        printed = "".join(capsys.readouterr())
        assert [message for message in messages if message not in printed] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"--lean -o exports/agent/step-{STEP}.onnx", "is where a run keeps its full model"),
        (
            "--weights int8 -o exports/../exports/agent/best.onnx",
            "such as exports/../exports/agent/best.int8.onnx",
        ),
        ("--lean -o policy.onnx", "is where a run keeps its full model"),
        ("--lean --profile unity -o exports/agent/unity/latest.onnx", "is where a run keeps its full model"),
        ("--weights int8 --profile unity", "is for the default profile"),
        ("--lean --episodes 5", "measure what --weights costs"),
    ],
)
def test_a_wrong_place_or_flag_is_refused_and_nothing_is_written(run, monkeypatch, capsys, words, message):
    before = small.contents(run)
    monkeypatch.chdir(run)
    assert export([".", *words.split()]) == 2
    assert message in capsys.readouterr().err and small.contents(run) == before
