"""These tests speak to scripted Godot games, and to our own game where the engine is installed."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from ppo_jax.envs.adapters.godot.behavior import GodotBehavior
from ppo_jax.envs.host.buffers import ALL, AgentBuffers, BufferLayout
from ppo_jax.envs.host.checks import EnvApiError, EnvError
from ppo_jax.errors import TrainingError
from tests.envs.adapters.godot_editor import editor
from tests.training import small

TURN = {"turn": {"size": 3, "action_type": "discrete"}, "go": {"size": 2, "action_type": "continuous"}}
INFO = {
    "type": "env_info",
    "n_agents": 3,
    "agent_policy_names": ["red team", "blue", "red team"],
    "observation_space": [{"obs": {"size": [1]}}, {"camera_2d": {"size": [1, 1, 2]}}, {"obs": {"size": [1]}}],
    "action_space": TURN,
}
OBS = [{"obs": [1]}, {"camera_2d": "0aff"}, {"obs": [3]}]
RESET = {"type": "reset", "obs": OBS}


def scripted(*replies):
    """The env is opened with a first reset. The game disconnects after its last reply."""
    remaining = iter([INFO, RESET, *replies])
    return editor(lambda message: next(remaining, None))


def step(env):
    for name, turns in {"red_team": [0, 2], "blue": [1]}.items():
        env.buffers[name].actions["action.turn"][:], env.buffers[name].actions["action.go"][:] = turns, 1
    env.step()


def test_policy_names_are_behaviors_and_each_agent_gets_its_own_action():
    infos = [{}, {}, {"is_success": True}]
    answer = {"type": "step", "obs": OBS, "reward": [1, 2, 3], "done": [False, False, True], "info": infos}
    with scripted(answer) as (env, received):
        red, blue = env.buffers["red_team"], env.buffers["blue"]
        assert red.obs["obs"].tolist() == [[1], [3]] and blue.obs["obs.camera_2d"].tolist() == [[[[10, 255]]]]
        step(env)
    assert [x["type"] for x in received[:4]] == ["handshake", "env_info", "reset", "action"]
    assert received[3]["action"] == [{"turn": turn, "go": [1, 1]} for turn in (0, 1, 2)]
    assert (red.terminated.tolist(), red.reward.tolist()) == ([False, True], [1, 3])
    assert not (red.truncated.any() or blue.done.any())
    assert env.episode_metrics == [(1, "red_team", 0, {"is_success": 1})]
    assert list(env.info.specs["blue"].action_space) == ["turn", "go"]


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "left Play mode"),
        ([b"\xff\xff\xff\xff"], "the limit is 268,435,456"),
        ([b'{"obs": [nan]}'], "not JSON"),
        ([RESET], "in place of a message of the type step"),
        ([{"type": "step", "obs": OBS, "reward": [1], "done": [0] * 3}], "as reward"),
        ([{"type": "step", "obs": [{"obs": [1, 2]}, *OBS[1:]], "reward": [0] * 3, "done": [0] * 3}], "shape"),
        ([{"type": "step", "obs": OBS, "reward": [0, None, 0], "done": [0] * 3}], "not one number"),
        ([{"type": "step", "obs": [{"obs": [1e39]}, *OBS[1:]], "reward": [0] * 3, "done": [0] * 3}], "inf"),
    ],
)
def test_a_fault_is_named(replies, message):
    with scripted(*replies) as (env, _), pytest.raises(TrainingError, match=message):
        step(env)


JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.sampled_from(["", "0a", "discrete"]),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(["obs", "size", "space", "2d"]), x),
)


@given(JSON, JSON)
def test_any_json_is_read_or_named(entry, value):
    with contextlib.suppress(EnvApiError):
        GodotBehavior({"obs": entry}, TURN)
    behavior = GodotBehavior({"obs": {"size": [1]}}, TURN)
    buffers = AgentBuffers(BufferLayout(behavior.spec, 1))
    with contextlib.suppress(EnvApiError, EnvError):
        buffers.write_obs(ALL, behavior.observations([value]))
        buffers.check_report()
        assert np.isfinite(buffers.obs["obs"]).all()


@pytest.mark.skipif(not shutil.which(os.environ.get("GODOT", "godot")), reason="needs Godot 4")
def test_the_real_engine_plays_our_game(tmp_path):
    shutil.copytree("envs/godot_catch", tmp_path / "game")
    settings = [f"env.id=godot:{tmp_path / 'game'}", "env.num_envs=2", "total_steps=4096"]
    pj.Trainer(None, pj.load_config("envs/godot_catch.yaml", settings), run := tmp_path / "run").run()
    assert 0 < small.rows(run)[0]["env/caught"] < 0.5 and (run / "policy.godot.onnx").exists()
