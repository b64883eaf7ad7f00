"""These tests play whole episodes with every built-in network, as source code and in onnxruntime."""

import functools
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import ppo_jax as pj
from bench import headers
from ppo_jax import spaces
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.source import c, runners
from ppo_jax.export.source.publish import Header, Script, random_inputs, source_of
from ppo_jax.export.source.translate import translate
from ppo_jax.export.variant import FULL, Variant
from tests.export.source.running import STRICT, as_python, assert_same, in_c, in_godot, in_python
from tests.policy.cases import ACTIONS, NETWORKS, OBSERVATIONS, random_mask, random_obs, random_weights
from tests.processes import needs_godot

STEPS, EPISODE = 60, 40
PLAIN = Variant(deterministic=True)
GRID, VECTOR = Box(0, 255, (6, 5, 2), np.uint8), OBSERVATIONS["vector"]
BODY = Dict({key: OBSERVATIONS["nested"][key] for key in ("body", "secret")})
CROWD = Dict(objects=Box(-3, 3, (4, 2)), target=Discrete(3))
WIDE = Dict(places=MultiDiscrete([1500, 1000]), vector=VECTOR)
SPREAD = {"squash": True, "state_dependent_std": True}


def memory(cell):
    return {"hidden": [6], "memory": {"cell": cell, "size": 5}}


def cnn(kind):
    return {"hidden": [], "cnn": kind, "shared": True}


# The observations, the actions, the network, the frames and the variant.
CASES = {
    "mlp": (VECTOR, "hybrid", {"hidden": [8, 8]}, 1, FULL),
    "gru": (BODY, "branches", memory("gru") | {"critic_only": ["secret"], "activation": "relu"}, 1, FULL),
    "lstm": (VECTOR, "unbounded", memory("lstm") | {"layer_norm": True, "activation": "elu"}, 1, PLAIN),
    "mingru": (BODY, "number", memory("mingru") | SPREAD | {"activation": "swish", "shared": True}, 3, FULL),
    "crowd": (CROWD, "choice", {"hidden": [4], "entities": ["objects"], "goal": ["target"]}, 2, PLAIN),
    "wide": (WIDE, "switches", {"hidden": [2]}, 1, Variant(lean=True, weights="int8")),
    "small": (GRID, "choice", cnn("small"), 2, PLAIN),
    "resnet": (GRID, "choice", cnn("resnet"), 1, PLAIN._replace(weights="int8")),
    "nature": (Box(0, 255, (36, 36, 1), np.uint8), "choice", cnn("nature"), 1, PLAIN),
    "encoder": (BODY, "number", NETWORKS["encoder"], 1, PLAIN._replace(lean=True)),
}
WITHOUT_IMAGES = ["mlp", "gru", "lstm", "mingru", "crowd"]


def model_of(space, action_space, network, frames=1, variant=PLAIN):
    spec = spaces.BehaviorSpec(space, action_space, bool(spaces.branches(action_space)))
    exporter = OnnxExporter("agent", spec, pj.Config(env={"frame_stack": frames}, network=network), variant)
    weights = random_weights(exporter.policy, np.random.default_rng(0))
    moments = {name: x._replace(var=x.var - 499) for name, x in weights.obs_moments.items()}  # near 1
    return exporter.model_bytes(exporter.stored_weights(weights._replace(obs_moments=moments)))


@functools.cache
def case(name):
    """Returns a model, and two of its episodes."""
    space, action, *others = CASES[name]
    model, rng = model_of(space, ACTIONS[action], *others), np.random.default_rng(1)
    inputs = random_obs(space, rng, STEPS) | random_inputs(translate(model), STEPS)
    if spaces.branches(ACTIONS[action]):
        inputs["action_mask"] = random_mask(ACTIONS[action], rng, STEPS)
    if "obs.objects" in inputs:
        inputs["obs.objects"] *= rng.random((STEPS, 4, 1)) < 0.6
    for x in inputs.values():
        x[0] = 0  # as from a struct that was only cleared
    return model, headers.in_onnxruntime(model, inputs, np.arange(STEPS) % EPISODE == 0)


def test_the_headers_of_all_networks_play_as_their_models_in_one_program(tmp_path):
    texts = {name: source_of(case(name)[0], Header(Path(name)), {})[1] for name in CASES}
    for name, text in texts.items():
        (tmp_path / f"{name}.h").write_text(text)
    episodes = {name: case(name)[1] for name in CASES}
    for name, outputs in in_c(tmp_path, episodes, "-O1", "-fstack-usage").items():
        assert_same(outputs, episodes[name].outputs, name)
    assert not np.array_equal(*(episodes["mlp"].outputs[x] for x in ("action.use.0", "sampled_action.use.0")))
    assert "static const int8_t wide_weights" in texts["wide"]

    # The compiler's own figures, for all functions of a header together.
    frames = [line.split("\t") for line in next(tmp_path.glob("*.su")).read_text().splitlines()]
    for name, text in texts.items():
        used = sum(int(size) for place, size, _ in frames if re.search(f":({name}_\\w+|play_{name})$", place))
        assert used <= int(re.search(r"_STACK_BYTES (\d+)", text)[1]), name
    symbols = subprocess.run(["nm", "main"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "alloc" not in symbols
    assert set(re.findall(r" (\w) \w+_weights_\d+$", symbols, re.MULTILINE)) == {"r"}  # read-only and private


@pytest.mark.parametrize("run", [in_python, pytest.param(in_godot, marks=needs_godot)])
def test_scripts_play_as_their_models(run, tmp_path):
    for name in WITHOUT_IMAGES + ["small"] * (run is in_godot):
        model, episodes = case(name)
        program, text = source_of(model, Script(path := tmp_path / "policy.gd"), {})
        path.write_text(text)
        assert_same(run(path, program, episodes.inputs), episodes.outputs, name)


def test_a_script_refuses_a_wrong_missing_or_unknown_input():
    script = as_python(source_of(case("lstm")[0], Script(Path("policy.gd")), {})[1])
    blank = script.blank_inputs()
    assert script.act(blank)["next_memory"] and not script.errors
    assert script.act(blank | {"obs": [1, 2]}) == script.act({"obs": blank["obs"]}) == {}
    assert script.act(blank | {"action_mask": [True]}) == {}
    assert script.errors == [
        "The policy needs 3 numbers as obs, and was given 2.",
        "The policy needs 20 numbers as memory, and was given 0.",
        "The policy has no input action_mask. It takes obs, memory.",
    ]


def test_the_compiler_leaves_out_the_critic_unless_value_is_read(tmp_path):
    (tmp_path / "mlp.h").write_text(source_of(case("mlp")[0], Header(Path("mlp.h")), {})[1])
    (tmp_path / "main.c").write_text(
        '#include "mlp.h"\nvoid send(float);\n'
        "void step(const mlp_input *in) { mlp_output out; mlp_act(in, &out); send(out.FIELD[0]); }\n"
    )

    def weights(field):
        words = ["gcc", "-Os", *STRICT, f"-DFIELD={field}", "-S", "-o", "-", "main.c"]
        code = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        return sum(map(int, re.findall(r"\.size\s+mlp_weights_\d+, (\d+)", code))) // 4

    assert weights("value") - weights("action_move") == (3 + 1) * 8 + (8 + 1) * 8 + 8


HOSTILE = ["a.b", "a_b", "a-b", "a_b_2", "*/ int", "x??/", "y\\", 'q"\n#error', "速度", "%s {a}", "🙂"]


@pytest.mark.parametrize("run", [in_python, pytest.param(in_godot, marks=needs_godot)])
def test_a_users_names_stay_text(run, tmp_path, capsys):
    space = Dict({key: Box(-1, 1, (1,)) for key in HOSTILE} | {"none": Box(0, 1, (0,))})
    model = model_of(space, Dict(mean=Box(-1, 1, (2,))), {"hidden": [], "shared": True})
    inputs = random_obs(space, np.random.default_rng(0), 2)
    expected = headers.in_onnxruntime(model, inputs, np.ones(2, bool))
    metadata = {"behavior": "\n#error\\", "env_id": "*/ ??/\r\u202e"}

    program, text = source_of(model, Header(path := tmp_path / "my policy??.h"), metadata)
    path.write_bytes(text.encode("ascii"))
    assert_same(runners.run_header(path, "my_policy__", program, inputs), expected.outputs, "C")
    assert 'float action_mean_2[2];  // "action.mean"' in text
    assert 'In the header, "action.mean" is the field action_mean_2.' in capsys.readouterr().err

    program, text = source_of(model, Script(path := tmp_path / "policy.gd"), metadata)
    path.write_bytes(text.encode("ascii"))
    assert_same(run(path, program, inputs), expected.outputs, "GDScript")


def test_of_fields_that_clash_the_least_changed_keeps_its_name():
    fields = c.field_names(["obs.a.b", "obs.a-b", "obs.a_b", "obs.a_b_2"])
    assert list(fields.values()) == ["obs_a_b_3", "obs_a_b_4", "obs_a_b", "obs_a_b_2"]
