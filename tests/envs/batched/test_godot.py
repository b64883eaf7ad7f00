"""These tests speak to scripted Godot games, and to our own game where the engine is installed."""

import contextlib
import json
import os
import shutil
import socket
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.godot.behavior import GodotBehavior
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.errors import TrainingError
from ppo_jax.inference.batched import open_batched_env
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


@contextlib.contextmanager
def editor(*replies):
    """Yields an env whose game answers with `replies` and then disconnects, and what the game was sent."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, received = probe.getsockname()[1], []

    def play():
        while (connection := socket.socket()).connect_ex(("127.0.0.1", port)):
            connection.close()
            time.sleep(0.02)
        with connection, connection.makefile("rb") as file:
            for reply in (None, *replies):
                received.append(json.loads(file.read(int.from_bytes(file.read(4), "little"))))
                if reply:
                    data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                    connection.sendall(
                        data if data[:1] == b"\xff" else len(data).to_bytes(4, "little") + data
                    )

    threading.Thread(target=play, daemon=True).start()
    with contextlib.closing(open_batched_env(EnvConfig(id="godot:editor", kwargs={"port": port}), 0)) as env:
        yield env, received


def step(env):
    actions = {"red_team": [0, 2], "blue": [1]}
    return env.step(
        {x: {"action.turn": np.array(a), "action.go": np.ones((len(a), 2))} for x, a in actions.items()}
    )


def test_policy_names_are_behaviors_and_each_agent_gets_its_own_action():
    infos = [{}, {}, {"is_success": True}]
    answer = {"type": "step", "obs": OBS, "reward": [1, 2, 3], "done": [False, False, True], "info": infos}
    with editor(INFO, RESET, answer) as (env, received):
        first, second = env.reset(), step(env)
    assert [x["type"] for x in received] == ["handshake", "env_info", "reset", "action"]
    assert received[-1]["action"] == [{"turn": turn, "go": [1, 1]} for turn in (0, 1, 2)]
    assert first.decisions["red_team"].obs["obs"].tolist() == [[1], [3]]
    assert first.decisions["blue"].obs["obs.camera_2d"].tolist() == [[[[10, 255]]]]
    (ended,) = second.endings.values()
    assert (ended.slots, ended.reward, ended.truncated, ended.metrics) == (
        [1],
        [3],
        [False],
        [{"is_success": 1}],
    )
    assert list(env.specs["blue"].action_space) == ["turn", "go"]


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "left Play mode"),
        ([b"\xff\xff\xff\xff"], "the limit is 268,435,456"),
        ([b'{"obs": [nan]}'], "not JSON"),
        ([RESET], "in place of a message of the type step"),
        ([{"type": "step", "obs": OBS, "reward": [1], "done": [0] * 3}], "as reward"),
        ([{"type": "step", "obs": [{"obs": [1, 2]}, *OBS[1:]], "reward": [0] * 3, "done": [0] * 3}], "shape"),
    ],
)
def test_a_fault_is_named(replies, message):
    with editor(INFO, RESET, *replies) as (env, _), pytest.raises(TrainingError, match=message):
        env.reset()
        step(env)


JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.sampled_from(["", "0a", "discrete"]),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(["obs", "size", "space", "2d"]), x),
)


@given(JSON, JSON)
def test_any_json_is_read_or_named(entry, value):
    with contextlib.suppress(EnvApiError):
        GodotBehavior({"obs": entry}, TURN)
    with contextlib.suppress(EnvApiError):
        assert np.isfinite(GodotBehavior({"obs": {"size": [1]}}, TURN).observations([value])["obs"]).all()


@pytest.mark.skipif(not shutil.which(os.environ.get("GODOT", "godot")), reason="needs Godot 4")
def test_the_real_engine_plays_our_game(tmp_path):
    shutil.copytree("envs/godot_catch", tmp_path / "game")
    settings = [f"env.id=godot:{tmp_path / 'game'}", "env.num_envs=2", "total_steps=4096"]
    pj.Trainer(None, pj.load_config("envs/godot_catch.yaml", settings), run := tmp_path / "run").run()
    assert 0 < small.rows(run)[0]["env/caught"] < 0.5 and (run / "policy.godot.onnx").exists()
