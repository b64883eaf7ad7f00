"""These tests check the unity profile against ML-Agents' model contract, and against the default model."""

import io

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export import unity
from ppo_jax.export.__main__ import main
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.interface import model_outputs
from ppo_jax.export.runtime import Session
from tests.export.lowering.test_convert import PORTABLE
from tests.policy.cases import quickly, random_mask, random_obs, random_weights
from tests.training import small

F, I = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64  # noqa: E741
VECTOR, CAMERA = Box(-5, 5, (3,)), Box(0, 255, (20, 24, 3), np.uint8)
MOVE, BRANCHES = Box(-1, 1, (2,)), MultiDiscrete([3, 4])
ALWAYS = {"version_number": (F, [1]), "memory_size": (F, [1])}
CONTINUOUS = {
    "continuous_actions": (F, ["B", 2]),
    "deterministic_continuous_actions": (F, ["B", 2]),
    "continuous_action_output_shape": (F, [1]),
}
DISCRETE = {
    "discrete_actions": (I, ["B", 2]),
    "deterministic_discrete_actions": (I, ["B", 2]),
    "discrete_action_output_shape": (F, [1, 2]),
}
OBS, MASKS = {"obs_0": (F, ["B", 3])}, {"action_masks": (F, ["B", 7])}
# Observations, actions, memory, and then the inputs and outputs that Unity expects.
CASES = {
    "continuous": (VECTOR, MOVE, None, OBS, CONTINUOUS),
    "discrete": (VECTOR, BRANCHES, None, OBS | MASKS, DISCRETE),
    "mixed": (VECTOR, Dict(a=MOVE, b=BRANCHES), None, OBS | MASKS, CONTINUOUS | DISCRETE),
    "visual": (Dict(a=VECTOR, b=CAMERA), MOVE, None, OBS | {"obs_1": (F, ["B", 3, 20, 24])}, CONTINUOUS),
    "recurrent": (
        VECTOR,
        BRANCHES,
        {"cell": "lstm", "size": 4},
        OBS | MASKS | {"recurrent_in": (F, ["B", 1, 17])},
        DISCRETE | {"recurrent_out": (F, ["B", 1, 17])},
    ),
}


def signature(values):
    tensors = {value.name: value.type.tensor_type for value in values}
    return {name: (t.elem_type, [d.dim_value or "B" for d in t.shape.dim]) for name, t in tensors.items()}


@pytest.mark.parametrize("case", CASES)
def test_contract_and_parity(case):
    obs_space, action_space, memory, inputs, outputs = CASES[case]
    config = pj.Config(network={"hidden": [8], "memory": memory}, export={"profile": "unity"})
    spec = spaces.BehaviorSpec(obs_space, action_space, "action_masks" in inputs)
    exporter, rng, file = OnnxExporter("agent", spec, config), np.random.default_rng(0), io.BytesIO()
    weights = random_weights(exporter.policy, rng)
    exporter._engine_model("unity").template.write(file, weights)
    model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert (signature(model.graph.input), signature(model.graph.output)) == (inputs, outputs | ALWAYS)
    assert [(x.domain, 7 <= x.version <= 15) for x in model.opset_import] == [("", True)]
    absent = {"GRU", "RNN", "If", "Loop", "Scan", "GroupNormalization", "LpNormalization"}
    assert not absent & {node.op_type for node in model.graph.node}

    default_inputs = random_obs(obs_space, rng, 32)
    unity_inputs = {
        f"obs_{i}": np.float32(x.transpose(0, 3, 1, 2) / 255 if x.ndim == 4 else x)
        for i, x in enumerate(default_inputs.values())
    }
    if spec.masked:
        default_inputs["action_mask"] = random_mask(action_space, rng, 32)
        unity_inputs["action_masks"] = np.float32(default_inputs["action_mask"])
    if memory:
        default_inputs["memory"] = np.float32(rng.uniform(-1, 1, (32, 16)))
        unity_inputs["recurrent_in"] = np.pad(default_inputs["memory"], [(0, 0), (0, 1)])[:, None]
    names = list(outputs | ALWAYS)
    actual = dict(
        zip(names, onnxruntime.InferenceSession(file.getvalue()).run(names, unity_inputs), strict=True)
    )
    expected = jax.device_get(
        quickly(lambda *args: model_outputs(exporter.policy, *args))(weights, default_inputs)
    )
    assert (actual["version_number"], actual["memory_size"]) == (3, 17 if memory else 0)
    if "continuous_actions" in actual:
        assert actual["continuous_action_output_shape"] == 2
        wanted = expected.get("action.a", expected.get("action"))
        np.testing.assert_allclose(actual["deterministic_continuous_actions"], wanted, atol=1e-5)
    if "discrete_actions" in actual:
        assert actual["discrete_action_output_shape"].tolist() == [[3, 4]]
        assert (
            actual["deterministic_discrete_actions"] == expected.get("action.b", expected.get("action"))
        ).all()
        assert np.take_along_axis(default_inputs["action_mask"], actual["discrete_actions"] + [0, 3], 1).all()
    if memory:
        np.testing.assert_allclose(actual["recurrent_out"][:, 0, :16], expected["next_memory"], atol=1e-5)


def model_of(observed, *facts, frame_stack=1, **network):
    """Returns a game's Unity model with random weights, and the default profile's outputs as a function."""
    config = pj.Config(
        env={"frame_stack": frame_stack}, network={"hidden": [8], "channels": "first", **network}
    )
    exporter = OnnxExporter("agent", spaces.BehaviorSpec(observed, Dict(a=MOVE, b=BRANCHES), True), config)
    weights, file = random_weights(exporter.policy, np.random.default_rng(0)), io.BytesIO()
    model = unity.UnityModel(exporter.policy, exporter.outputs, weights, exporter._noise, True, *facts)
    model.template.write(file, weights)
    exporter._template.write(default := io.BytesIO(), weights)
    return model, Session(file.getvalue()), Session(default.getvalue()).run


@pytest.mark.parametrize("settings", [{"frame_stack": 3}, {"memory": {"size": 4}}])
def test_an_episode_starts_with_an_empty_memory_after_the_run_for_a_done_agent(settings):
    _, session, default = model_of(VECTOR, **settings)
    blank, masks = np.zeros((1, *session.inputs["recurrent_in"][0])), np.ones((1, 7))
    for first in (1, 0):  # a true step may see zeros too
        done = session.run({"obs_0": np.zeros((1, 3)), "action_masks": masks, "recurrent_in": blank})
        kept, memory = done["recurrent_out"], blank[:, 0, 1:]
        for obs in (np.full((1, 3), x) for x in (first, 0, 2)):
            actual = session.run({"obs_0": obs, "action_masks": masks, "recurrent_in": kept})
            expected = default({"obs": obs, "action_mask": masks, "memory": memory})
            kept, memory = actual["recurrent_out"], expected["next_memory"]
            np.testing.assert_allclose(kept[:, 0, :-1], memory, atol=1e-6)
            np.testing.assert_allclose(
                actual["deterministic_continuous_actions"], expected["action.a"], atol=1e-6
            )


@pytest.mark.parametrize(
    ("observed", "misreading", "as_learned"),
    [
        (Box(0, 1, (2, 3, 4)), "interleaved", lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape)),
        (Box(0, 255, (1, 3, 4), np.uint8), "dimmed", lambda x: 85 * x),
    ],
)
def test_the_model_of_a_run_with_raw_images_misreads_them_as_the_run_did(observed, misreading, as_learned):
    model, session, default = model_of(observed, "3.0.0", {"obs": misreading})
    fed, masks = np.random.default_rng(0).integers(0, 2, (5, *observed.shape)), np.ones((5, 7))
    inputs = {"obs": as_learned(fed), "action_mask": masks}
    actual = session.run({"obs_0": fed, "action_masks": masks})["deterministic_continuous_actions"]
    np.testing.assert_allclose(actual, default(inputs)["action.a"], atol=1e-6)
    np.testing.assert_allclose(model.run(session.run, inputs)["action.a"], actual, atol=1e-6)
    with pytest.raises(UsageError, match=r"env\.kwargs\.pixel_order=interleaved"):
        unity.UnityModel(model._policy, None, None, {}, True, "4.0.0", {"obs": "unknown"})


def node(operator, **attributes):
    return onnx.helper.make_node(operator, ["x"], ["y"], **attributes)


def test_what_the_built_in_rules_emit_and_attributes_without_effect_are_allowed():
    nodes = [node(operator) for operator in PORTABLE.split()]
    nodes += [node("AveragePool", count_include_pad=1, pads=[0, 0]), node("AveragePool", pads=[1, 1])]
    unity._check_nodes([*nodes, node("MaxPool", dilations=[1, 1], ceil_mode=0, pads=[1, 1, 1, 1])])
    assert all(onnx.defs.has(operator, 15, "") for operator in unity._OPERATORS.split())


@pytest.mark.parametrize(
    ("operator", "attributes", "words"),
    [
        *[(operator, {}, f"operator {operator}") for operator in ("GRU", "Det", "EyeLike", "LpPool")],
        ("AveragePool", {"count_include_pad": 1, "pads": [0, 1]}, "count_include_pad.*jnp.pad"),
        ("AveragePool", {"count_include_pad": 1, "auto_pad": "SAME_UPPER"}, "count_include_pad"),
        ("MaxPool", {"dilations": [1, 2]}, "MaxPool with dilations"),
        ("ConvTranspose", {"output_shape": [4]}, "output_shape"),
    ],
)
def test_what_unity_lacks_or_ignores_is_refused(operator, attributes, words):
    with pytest.raises(UsageError, match=words):
        unity._check_nodes([node("Relu"), node(operator, **attributes)])


def test_the_graph_is_checked_when_the_exporter_is_made(monkeypatch):
    monkeypatch.setattr(unity, "_OPERATORS", unity._OPERATORS.replace(" Tanh ", " "))
    config = pj.Config(network={"hidden": [8]}, export={"profile": "unity"})
    with pytest.raises(UsageError, match="operator Tanh"):
        OnnxExporter("agent", spaces.BehaviorSpec(VECTOR, MOVE, False), config)


def test_as_a_setting_every_checkpoint_gets_one_and_the_command_makes_the_same(tmp_path):
    small.train(run := tmp_path / "run", {"export": {"profile": "unity"}})
    exported = {path.name for path in (run / "exports/agent/unity").glob("step-*")}
    assert exported == {f"step-{step}.onnx" for step in small.steps(run)}
    assert main([str(run), "--profile", "unity", "-o", str(tmp_path / "by hand.onnx")]) == 0
    assert (tmp_path / "by hand.onnx").read_bytes() == (run / "policy.unity.onnx").read_bytes()
