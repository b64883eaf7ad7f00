import json

import jax
import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, Featurizer, read_columns
from tests.policy.cases import ACTIONS, OBSERVATIONS


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def featurize(space, obs, normalize=True, **network):
    featurizer = Featurizer(space, NetworkConfig(**network), normalize)
    return jax.jit(lambda obs: featurizer(featurizer.empty_moments(), obs))(spaces.flatten(space, obs, "obs"))


@pytest.mark.parametrize("space", [*OBSERVATIONS.values(), *ACTIONS.values()], ids=[*OBSERVATIONS, *ACTIONS])
def test_a_space_survives_strict_json(space):
    back = spaces.from_json(json.loads(json.dumps(spaces.to_json(space), allow_nan=False)))
    assert back == space
    assert list(spaces.leaves(back, "x")) == list(spaces.leaves(space, "x"))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Text(5), "is a Text space"),
        (Sequence(Discrete(2)), "is a Sequence space"),
        (Graph(Discrete(2), None), "is a Graph space"),
        (Dict({"a": Tuple([Discrete(2), OneOf([Discrete(2)])])}), r"\.a\.1 is a OneOf space"),
        (Dict({"a.b": Discrete(2), "a": Dict({"b": Discrete(2)})}), "both called"),
        (Dict({}), "is empty"),
        (Box(0, 1, (0,)), "is empty"),
        (Discrete(3, start=2**31), "do not fit in 32 bits"),
    ],
)
def test_other_spaces_are_refused_by_name(space, message):
    for spec in (spaces.BehaviorSpec(space, Discrete(2)), spaces.BehaviorSpec(Discrete(2), space)):
        with pytest.raises(pj.UsageError, match=message):
            Policy(spec, NetworkConfig(), True)


def test_whole_number_boxes_and_vast_one_hots_are_refused():
    with pytest.raises(pj.UsageError, match=r"action is a Box of int64.*use MultiDiscrete"):
        ActionLayout(Box(0, 5, (2,), np.int64))
    with pytest.raises(pj.UsageError, match="obs has 1,000,000 choices"):
        Featurizer(Discrete(10**6), NetworkConfig(), True)


def test_choices_are_one_hot_from_their_start():
    space = Tuple(
        [Discrete(3, start=-1), MultiDiscrete([2, 2, 3], start=[0, 0, 5]), MultiBinary(2), Box(0, 9, ())]
    )
    obs = (np.array([1]), np.array([[1, 0, 6]]), np.array([[0, 1]]), np.array([2.5]))
    features, columns = featurize(space, obs), Featurizer(space, NetworkConfig(), True).columns()[VECTOR]
    assert_array_equal(features.vector, [[2, 1, 0, 1, 0, 1, 2.5]])
    assert_array_equal(read_columns(features, columns), [[0, 0, 1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 2.5]])


@pytest.mark.parametrize(
    ("space", "network", "read_as", "dtype"),
    [
        (pixels(210, 160, 3), {}, (210, 160, 3), np.uint8),
        (pixels(4, 84, 84), {}, (84, 84, 4), np.uint8),
        (pixels(4, 60, 80, 3), {}, (60, 80, 12), np.uint8),
        (pixels(4, 3, 60, 80), {}, (60, 80, 12), np.uint8),
        (pixels(64, 48), {}, (64, 48, 1), np.uint8),
        (pixels(7, 7, 3), {}, (7, 7, 3), np.float32),
        (Box(0, 1, (10, 10, 4), bool), {}, (10, 10, 4), np.float32),
        (Box(0, 1, (10, 10, 10)), {}, (10, 10, 10), np.float32),
        (MultiBinary([8, 8, 111]), {}, (8, 8, 111), np.float32),
        (MultiBinary([111, 8, 8]), {}, (8, 8, 111), np.float32),
        (Box(0, 1, (6, 7, 12)), {"channels": "last"}, (6, 7, 12), np.float32),
        (Box(0, 1, (12, 6, 7)), {"channels": "first"}, (6, 7, 12), np.float32),
        (Box(0, 1, (20, 30)), {"cnn": "small"}, (20, 30, 1), np.float32),
        (Box(0, 1, (20, 30)), {}, None, None),
        (Box(0, 1, (3, 3, 2)), {}, None, None),
        (pixels(128), {}, None, None),
        (pixels(4, 128), {}, None, None),
        (pixels(84, 84, 3), {"cnn": "none"}, None, None),
    ],
)
def test_which_observations_are_images(space, network, read_as, dtype):
    featurizer = Featurizer(space, NetworkConfig(**network), True)
    obs = {"obs": jax.ShapeDtypeStruct((2, *space.shape), spaces.dtype_of(space))}
    features = jax.eval_shape(lambda obs: featurizer(featurizer.empty_moments(), obs), obs)
    found = [(x.shape[1:], x.dtype) for x in features.separate.values()]
    assert found == ([(read_as, dtype)] if read_as else [])


def test_every_layout_of_a_picture_reads_alike():
    frames = np.random.default_rng(0).integers(0, 256, (1, 2, 18, 20, 3), np.uint8)
    side_by_side = np.concatenate([frames[:, 0], frames[:, 1]], -1)
    for obs in (side_by_side, side_by_side.transpose(0, 3, 1, 2), frames, frames.transpose(0, 1, 4, 2, 3)):
        assert_array_equal(featurize(pixels(*obs.shape[1:]), obs).separate["obs"], side_by_side)


def test_actions_reach_the_env_in_its_own_units():
    low, high = np.float32([0, -np.inf, 5, -np.inf]), np.float32([10, np.inf, np.inf, -3])
    space = Tuple([Discrete(3, start=-1), Box(low, high), MultiBinary([1, 2]), Box(-2, 2, ())])
    to_env = jax.jit(ActionLayout(space).to_env)
    continuous = np.array([[0.0] * 5, [0.5, 70, 70, 70, 70], [-9.0] * 5])
    action = to_env(Action(np.array([[0, 1, 0], [2, 0, 1], [1, 1, 1]]), continuous))
    assert_array_equal(action["action.0"], [-1, 1, 0])
    assert_allclose(action["action.1"], [[5, 0, 6, -4], [7.5, 70, 76, -3], [0, -9, 5, -13]])
    assert_array_equal(action["action.2"], [[[1, 0]], [[0, 1]], [[1, 1]]])
    assert_array_equal(action["action.3"], [0, 2, -2])


def test_a_clipped_action_lies_within_float64_bounds():
    largest = np.finfo(np.float64).max
    space = Box(np.array([-0.1, -largest]), np.array([0.1, largest]), dtype=np.float64)
    action = Action(np.zeros((2, 0), int), np.array([[5.0, 5.0], [-5.0, -5.0]]))
    rows = np.asarray(jax.jit(ActionLayout(space).to_env)(action)["action"], np.float64)
    assert all(space.contains(row) for row in rows)
    assert_allclose(rows, [[0.1, 5], [-0.1, -5]], rtol=1e-6)
