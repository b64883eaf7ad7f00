"""These tests check what a loaded policy takes and gives, on a model that returns its observation."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from onnx import TensorProto, helper

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import OnnxActor

BYTES, FLOATS = Box(0, 255, (2,), np.uint8), Box(-1, 1, (2,))


def echo(observation_space, action_space=None, masked=False, name="obs", trained_on=None, **metadata):
    dtype = {"f": TensorProto.FLOAT, "u": TensorProto.UINT8, "i": TensorProto.INT64}
    like_obs = dtype[spaces.dtype_of(observation_space).kind], ["batch", *observation_space.shape]
    inputs = [helper.make_tensor_value_info(name, *like_obs)]
    inputs += [helper.make_tensor_value_info("action_mask", TensorProto.BOOL, ["batch", 2])] * masked
    node, output = (
        helper.make_node("Identity", [name], ["action"]),
        helper.make_tensor_value_info("action", *like_obs),
    )
    graph = helper.make_graph([node], "echo", inputs, [output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)])
    metadata["observation_space"] = json.dumps(spaces.to_json(trained_on or observation_space))
    metadata["action_space"] = json.dumps(spaces.to_json(action_space or observation_space))
    helper.set_model_props(model, {"format": "1", "step": "0", **metadata})
    return OnnxPolicy(model.SerializeToString(), "echo")


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (BYTES, [1, 0.5], r"obs\[1\] = 0.5.*Scale the values to 0..255"),
        (BYTES, [[1, 2], [256, 3]], r"obs\[0\] = 256, outside"),
        (Discrete(3), 1.5, "obs = 1.5"),
        (Discrete(3, start=1), 0, "obs = 0, outside"),
        (FLOATS, [0, np.nan], r"obs\[1\] = nan"),
        (Box(-np.inf, np.inf, (2,)), np.float32([np.inf, 0]), r"obs\[0\] = inf"),
        (FLOATS, ["1", "0"], "not a number"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(space, obs, message):
    with pytest.raises(UsageError, match=message):
        echo(space)(obs)


def test_whole_floats_are_taken_and_floats_past_their_bounds_warn_once(capsys):
    assert echo(BYTES)([255.0, 0.0]).tolist() == [255, 0] and echo(Discrete(3))(2.0) == 2
    policy = echo(FLOATS)
    assert policy([1, -1]).tolist() == [1, -1] and policy(np.float32([1.0000001, 0]))[0] > 1
    echo(Box(0, 1, (2,)))([-1e-7, 1])
    assert not capsys.readouterr().err
    assert [policy.outputs([0, x])["action"][1] for x in (1.5, 2)] == [1.5, 2]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "obs[1] = 1.5" in warning


def test_a_mask_holds_0_and_1_and_is_not_ignored_in_silence(capsys):
    policy = echo(Discrete(2), masked=True)
    assert policy(1, [0.0, 1.0]) == 1
    with pytest.raises(UsageError, match="action mask with the value -inf"):
        policy(1, [-np.inf, 0])
    echo(Discrete(2))(1, [1, 0])
    assert "trained without action masks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("observation_space", "action_space", "obs", "expected"),
    [
        (FLOATS, Box(-0.1, 0.1, (2,), np.float64), [0.1, -0.1], [0.1, -0.1]),  # as float32, 0.1 is larger
        (FLOATS, Box(-1, 1, (2,), np.float16), [0.5, 1], [0.5, 1]),
        (FLOATS, Box(-1, 1, (2,), np.int32), [0.9, -0.2], [1, 0]),
        (Box(-1, 1, ()), Box(-1, 1, ()), 0.5, 0.5),
        (MultiDiscrete([2, 2]), MultiBinary(2), [1, 0], [1, 0]),
        (Discrete(3), Discrete(3), 2, 2),
    ],
)
def test_the_action_is_in_its_space(observation_space, action_space, obs, expected):
    action = echo(observation_space, action_space)(obs)
    assert action.tolist() == expected and action.dtype == action_space.dtype
    assert action_space.contains(action)


def test_a_model_does_not_fit_an_env_whose_choices_start_elsewhere():
    policy, shifted = echo(Discrete(3)), Discrete(3, start=-1)
    policy.check_fit(policy)
    for obs, action in ((shifted, Discrete(3)), (Discrete(3), shifted)):
        with pytest.raises(UsageError, match="start=-1"):
            policy.check_fit(SimpleNamespace(observation_space=obs, action_space=action))


def test_what_only_the_critic_saw_is_not_asked_for():
    policy = echo(FLOATS, name="obs.policy", trained_on=Dict(critic=FLOATS, policy=FLOATS))
    assert policy({"policy": [1, 0]}).tolist() == [1, 0]
    with pytest.raises(UsageError, match=r"lacks obs.policy. .* with these parts: policy.$"):
        policy(np.zeros(2))


def test_an_actor_takes_any_row_of_a_finished_env_but_no_frames_in_0_to_1():
    memory = np.zeros((1, 0), np.float32)
    assert OnnxActor(echo(Discrete(3))).act({"obs": np.array([7])}, None, memory, False)["action"] == 7
    with pytest.raises(UsageError, match=r"obs\[0\] = 0.5"):
        OnnxActor(echo(BYTES)).act({"obs": np.array([[0.5, 1]])}, None, memory, False)
