"""These tests read JSON files in the layout of Godot's demo recorder, which are written here."""

import contextlib
import json

import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax import UsageError
from ppo_jax.config.schema import ImitationConfig, NetworkConfig
from ppo_jax.demos import dataset
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec

ACTIONS = Dict([("move", Box(-1, 1, (2,))), ("jump", Discrete(3))])
POLICY = Policy(BehaviorSpec(Box(-9, 9, (1,)), ACTIONS), NetworkConfig(), True)
EPISODES = [
    [[[1.0], [2.0], [3.0]], [[0.5, -1, 2.0], [0, 1, 0]]],
    [[[4.0]], []],
    [[[5.0], [6.0]], [[1, 0, 1]]],
]


def load(path, text, encoding="utf-8"):
    path.write_text(text, encoding)
    return dataset.load(POLICY, ImitationConfig(demos=[str(path)]), None)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_observation_gets_its_action_in_the_games_order(tmp_path, encoding):
    demos = load(tmp_path / "d.json", json.dumps(EPISODES) + "\n", encoding)
    assert demos.obs["obs"].tolist() == [[1], [2], [5]] and demos.ended.tolist() == [False, True, True]
    assert demos.action.continuous.tolist() == [[0.5, -1], [0, 1], [1, 0]]
    assert demos.action.discrete.tolist() == [[2], [0], [1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(EPISODES)[:-9], "is not whole JSON"),
        ("[" * 100_000, "is not whole JSON"),
        ('{"obs": [1], "action": [0]}', "not what Godot's demo recorder writes"),
        ("[[[[1], [2]], [[0, 1]]]]", r"shape \(2,\) in .* takes 3 numbers, for action.move, action.jump"),
        ("[[[[1], [2, 3], [4]], [[0, 0, 1], [0, 0, 1]]]]", "differ in size"),
        ("[]", "has no actions"),
    ],
    ids=range(6),
)
def test_another_file_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "d.json", text)


VALUES = (
    st.none() | st.integers() | st.floats() | st.text(max_size=1) | st.lists(st.integers(0, 1), max_size=3)
)


@given(st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=4), VALUES), max_size=2))
def test_a_file_with_any_part_replaced_is_read_or_named(tmp_path_factory, changes):
    episodes = json.loads(json.dumps(EPISODES))
    for path, value in changes:
        part = episodes
        for index in path[:-1]:
            child = part[index % len(part)]
            part = child if isinstance(child, list) and child else part
        part[path[-1] % len(part)] = value
    with contextlib.suppress(UsageError):
        demos = load(tmp_path_factory.getbasetemp() / "changed.json", json.dumps(episodes))
        assert len(demos.obs["obs"]) == len(demos.action.discrete) == len(demos.ended)
