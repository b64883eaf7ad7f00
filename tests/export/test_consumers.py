"""These tests run exported models with the programs in export/, which do not use ppo_jax."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import ppo_jax as pj
from export.python import play
from ppo_jax import spaces
from tests import gymnasium_envs

JAVASCRIPT = Path("export/javascript").absolute()
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (JAVASCRIPT / "node_modules").exists()),
    reason="needs node, and `npm install --prefix export/javascript`",
)


def test_python_plays_cartpole_without_our_packages(cartpole_run):
    hide = "import runpy, sys; sys.modules.update(jax=None, ppo_jax=None); del sys.argv[0]"
    script = f"{hide}; runpy.run_path(sys.argv[0], run_name='__main__')"
    words = [sys.executable, "-c", script, play.__file__, cartpole_run / "policy.onnx", "CartPole-v1", "2"]
    assert subprocess.check_output(words, text=True) == "Mean return over 2 episodes: 500\n"


def test_python_keeps_the_memory(recall_run):
    policy, env = play.Policy(recall_run / "policy.onnx"), pj.to_gymnasium("envs/recall.py:Recall")
    assert [play.play(policy, env, seed) for seed in range(12)] == [1] * 12


def test_python_passes_the_mask(taxi_run):
    policy = play.Policy(taxi_run / "policy.onnx")
    # Each step costs 1, and a pickup or drop-off that the mask forbids would cost 10.
    assert all(play.play(policy, gymnasium_envs.taxi(), seed) >= -30 for seed in range(12))
    assert [policy.act(7, gymnasium_envs.taxi().action_space, mask) for mask in np.eye(6)] == list(range(6))


@needs_node
def test_javascript_plays_its_own_cartpole(cartpole_run):
    words = ["node", JAVASCRIPT / "cartpole.js", cartpole_run / "policy.onnx"]
    assert subprocess.check_output(words, text=True) == "Mean return over 10 episodes: 500\n"


def in_javascript(body, *arguments):
    script = f"""
import {{ readFileSync }} from "node:fs";
import {{ Policy, readMetadata }} from "./policy.js";
const given = process.argv.slice(1).map((text) => eval(`(${{text}})`));  // JSON with NaN is JavaScript
const answers = [];
{body}
console.log(JSON.stringify(answers));"""
    words = ["node", "--input-type=module", "-e", script, *(json.dumps(x, default=str) for x in arguments)]
    return json.loads(subprocess.check_output(words, cwd=JAVASCRIPT))


def javascript_actions(*plays):
    """For each model and its steps, the actions or the errors. A step of None starts an episode."""
    body = """
for (const [model, steps] of given) {
  const policy = await Policy.load(readFileSync(model));
  answers.push([]);
  for (const inputs of steps) {
    if (inputs) answers.at(-1).push(await policy.act(inputs).then((x) => x.action, (x) => x.message));
    else policy.reset();
  }
}"""
    return in_javascript(body, *plays)


@needs_node
def test_javascript_keeps_the_memory_and_passes_the_mask(recall_run, taxi_run):
    def walk(colour):
        steps = [{"obs.lamp": colour if t == 0 else 4, "obs.at_doors": int(t == 7)} for t in range(8)]
        return [*steps[:4], {"obs.lamp": np.nan, "obs.at_doors": 0}, *steps[4:]]

    steps = [step for colour in (2, 0, 3, 1) for step in [*walk(colour), None]]
    masked = [{"obs": 7, "action_mask": mask} for mask in np.eye(6, dtype=bool).tolist()]
    doors, moves = javascript_actions((recall_run / "policy.onnx", steps), (taxi_run / "policy.onnx", masked))
    assert doors[8::9] == [2, 0, 3, 1] and all("obs.lamp[0] = NaN" in error for error in doors[4::9])
    assert moves == list(range(6))


GOOD = {"x": [0.5, 3e38], "eye": [0, 255], "n.0": 6, "n.1": [1, -1], "n.2": [True, False], "mask": [1, 0]}
BAD = [
    ("x", [0, np.nan]),
    ("x", [0, -np.inf]),
    ("x", [0, 1e39]),
    ("eye", [0, 256]),
    ("eye", [0, -1]),
    ("eye", [0, 0.5]),
    ("n.0", 4),
    ("n.0", 7),
    ("n.0", 5.5),
    ("n.1", [0, 2]),
    ("n.2", [0, 2]),
    ("mask", [0, np.nan]),
    ("mask", [0, 2]),
]


def named(inputs):
    return {"action_mask" if key == "mask" else f"obs.{key}": value for key, value in inputs.items()}


@pytest.fixture
def every_input(tmp_path):
    """A model with each kind of input, whose action is that of `obs.n.0`."""
    whole = Tuple([Discrete(2, start=5), MultiDiscrete([3, 3], start=[0, -1]), MultiBinary(2)])
    space = Dict(x=Box(-1, 1, (2,)), eye=Box(0, 255, (2,), np.uint8), n=whole)
    types = ["FLOAT", "UINT8", "INT64", "INT64", "INT64", "BOOL"]
    *inputs, action = (
        onnx.helper.make_tensor_value_info(name, getattr(onnx.TensorProto, kind), ["batch", *np.shape(x)])
        for (name, x), kind in zip([*named(GOOD).items(), ("action", 0)], [*types, "INT64"], strict=True)
    )
    node = onnx.helper.make_node("Identity", ["obs.n.0"], ["action"])
    graph, opset = onnx.helper.make_graph([node], "g", inputs, [action]), onnx.helper.make_opsetid("", 15)
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8)
    described = {"observation_space": space, "action_space": whole[0]}
    metadata = {key: json.dumps(spaces.to_json(x)) for key, x in described.items()}
    onnx.helper.set_model_props(model, metadata | {"format": "1", "step": "0"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@needs_node
def test_javascript_refuses_what_an_input_cannot_hold(every_input):
    bad = [*BAD, ("x", [0, None]), ("x", [0, ""]), ("x", [0])]
    steps = [named(GOOD | {key: value}) for key, value in bad]
    [[action, *errors]] = javascript_actions((every_input, [named(GOOD), *steps]))
    assert action == 6 and errors[0].startswith("The policy was given obs.x[1] = NaN. Give a finite")
    assert all(key in error for (key, _), error in zip(bad, errors, strict=True))
    assert errors[-1] == "obs.x has 1 values, and the model takes 2."


def test_python_and_load_policy_refuse_the_same(every_input):
    ours, theirs = pj.load_policy(every_input), play.Policy(every_input)
    for act, error in ((ours, pj.UsageError), (lambda x, mask: theirs.act(x, Discrete(9), mask), ValueError)):
        obs = named(GOOD)
        assert act(spaces.unflatten(ours.observation_space, obs, "obs"), GOOD["mask"]) == 6
        for key, value in BAD:
            obs = named(GOOD | {key: value})
            with pytest.raises(error, match=f"The policy was given .*{key}"):
                act(spaces.unflatten(ours.observation_space, obs, "obs"), obs["action_mask"])


@needs_node
def test_javascript_reads_any_metadata_as_onnx_wrote_it(tmp_path):
    rng, written = np.random.default_rng(0), []

    def text():
        return "".join(rng.choice(list('a"\n\u00e9\ufeff\U0001f600'), rng.choice([0, 1, 127, 128, 20_000])))

    for i in range(30):
        model = onnx.ModelProto(model_version=int(rng.integers(-(2**63), 2**63)), doc_string=text())
        written.append({text(): text() for _ in range(rng.integers(4))})
        onnx.helper.set_model_props(model, written[-1])
        onnx.save(model, tmp_path / f"{i}.onnx")
    body = "answers.push(...given.map((path) => readMetadata(readFileSync(path))));"
    assert in_javascript(body, *(tmp_path / f"{i}.onnx" for i in range(30))) == written
