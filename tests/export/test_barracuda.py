"""These tests hold the models for ML-Agents 2 to what Barracuda 2.0 and 3.0 read rightly.

Each rule of `assert_barracuda_reads` is a way in which its importer, in its source, departs from ONNX.
"""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple

import ppo_jax as pj
from ppo_jax.errors import UsageError
from ppo_jax.export.unity import UnityModel
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.export.test_unity import VECTOR, model_of

# Those that it imports, less Shape and Expand, which it folds for a batch of 1, and ReduceSum, whose axes
# 2.0 ignores.
OPERATORS = """Abs Add And ArgMax Cast Concat Conv Div Equal Exp Gather Greater Identity Less LessOrEqual Log
MatMul Max MaxPool Min Mul Neg RandomNormalLike RandomUniformLike Reciprocal ReduceMax ReduceMean Relu Reshape
Round Sigmoid Slice Sqrt Sub Tanh Transpose Where"""
BUFFER = Box(0, 1, (4, 3))
CASES = {
    "stack": (VECTOR, {"frame_stack": 2, "activation": "elu", "layer_norm": True, "squash": True}),
    "buffer": (Tuple([BUFFER, Box(0, 255, (3, 20, 24), np.uint8)]), {"memory": {"cell": "lstm", "size": 4}}),
    "looked-up": (Discrete(5000), {}),
    "goal": (VECTOR, {"goal": ["obs"]}),
    "one-pixel": (Box(0, 1, (1, 36, 40)), {"cnn": "nature"}),
}


def assert_barracuda_reads(graph):
    values = [*graph.input, *graph.value_info, *graph.output]
    shapes = {x.name: [dim.dim_value or -1 for dim in x.type.tensor_type.shape.dim] for x in values}
    for node in graph.node:
        assert node.op_type in OPERATORS.split()
        before, after = shapes.get(node.input[0]), shapes[node.output[0]]
        if node.op_type == "Where":
            assert before == after
        if node.op_type in ("Transpose", "Reshape") and before and after[0] == -1:  # or it sees NHWC
            assert not len(before) == len(after) == 4


@pytest.mark.parametrize("case", CASES)
def test_barracuda_reads_the_model_and_it_acts_as_the_policy(case):
    observed, settings = CASES[case]
    model, session, default = model_of(observed, "2.0.1", **settings)
    assert_barracuda_reads(model.template.graph)
    random = np.random.default_rng(0)
    fed = {name: random.integers(0, 256, (3, *shape)) / 255 for name, (shape, _) in session.inputs.items()}
    fed["action_masks"] = np.ones((3, 7))
    if case == "looked-up":
        fed["obs_0"] = np.array([0, 7, 4999]).reshape(fed["obs_0"].shape)
    inputs = {name: fed[sensor] for sensor, name in model.sensors.items()} | {
        "action_mask": fed["action_masks"]
    }
    if case == "looked-up":
        inputs["obs"] = inputs["obs"].ravel()
    if "recurrent_in" in fed:
        inputs["memory"] = fed["recurrent_in"][:, 0, :-1]
    if case == "buffer":  # the game writes its values in a row, and Barracuda keeps the entities' axis last
        inputs["obs.0"] = fed["obs_0"].transpose(0, 2, 1).reshape(3, *BUFFER.shape)
        inputs["obs.1"] = np.rint(255 * fed["obs_1"])
    actual, expected = session.run(fed), default(inputs)
    np.testing.assert_allclose(actual["deterministic_continuous_actions"], expected["action.a"], atol=1e-5)
    np.testing.assert_equal(actual["deterministic_discrete_actions"], expected["action.b"])
    np.testing.assert_allclose(model.run(session.run, inputs)["action.a"], expected["action.a"], atol=1e-5)


@pytest.mark.parametrize(
    ("package", "observed", "settings", "message"),
    [
        ("1.9.1-preview", VECTOR, {}, "Upgrade it to 2.0"),
        ("2.0.1", BUFFER, {"frame_stack": 2}, "Stack the sensor in Unity"),
        ("2.0.1", BUFFER, {"entities": ["obs"]}, r"attention over obs. Set network.entities=\[\]"),
        ("2.3.0-exp.3", VECTOR, {"encoder": "flax.linen:LayerNorm"}, "Use a built-in network"),
    ],
)
def test_what_it_cannot_run_stops_unless_no_model_is_needed(package, observed, settings, message):
    network = pj.Config(network={key: settings.get(key) for key in ("encoder", "entities")}).network
    policy = Policy(BehaviorSpec(observed, VECTOR), network, True, frame_stack=settings.get("frame_stack", 1))
    with pytest.raises(UsageError, match=f"{message}.*export.profile=default"):
        UnityModel(policy, None, None, {}, True, package)
