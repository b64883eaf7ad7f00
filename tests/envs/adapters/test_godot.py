"""These tests speak to scripted Godot games, and to our own game where the engine is installed."""

import contextlib
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ppo_jax as pj
from ppo_jax.envs.adapters.godot.behavior import GodotBehavior
from ppo_jax.envs.host.buffers import ALL, AgentBuffers, BufferLayout
from ppo_jax.envs.host.checks import EnvApiError, EnvError
from ppo_jax.errors import TrainingError
from tests.envs import opening
from tests.envs.adapters.godot_editor import editor
from tests.processes import needs_godot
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
    assert [x["type"] for x in received[:6]] == ["handshake", "env_info", "reset", "call", "call", "action"]
    assert received[5]["action"] == [{"turn": turn, "go": [1, 1]} for turn in (0, 1, 2)]
    assert (red.terminated.tolist(), red.reward.tolist()) == ([False, True], [1, 3])
    assert not (red.truncated.any() or blue.done.any())
    assert env.episode_metrics == [(1, "red_team", 0, {"is_success": 1})]
    assert list(env.info.specs["blue"].action_space) == ["turn", "go"]


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "left Play mode"),
        ([b"\xff\xff\xff\xff"], "the limit is 268,435,456"),
        ([b'{"obs": [nil]}'], "not JSON"),
        ([RESET], "in place of a message of the type step"),
        ([{"type": "step", "obs": OBS, "reward": [1], "done": [0] * 3}], "as reward"),
        ([{"type": "step", "obs": [{"obs": [1, 2]}, *OBS[1:]], "reward": [0] * 3, "done": [0] * 3}], "shape"),
        ([{"type": "step", "obs": OBS, "reward": [0, "1", 0], "done": [0] * 3}], "not one number"),
        ([{"type": "step", "obs": [{"obs": [1e39]}, *OBS[1:]], "reward": [0] * 3, "done": [0] * 3}], "inf"),
    ],
)
def test_a_fault_is_named(replies, message):
    with scripted(*replies) as (env, _), pytest.raises(TrainingError, match=message):
        step(env)


def one_agent(observation_space):
    return {"type": "env_info", "n_agents": 1, "observation_space": observation_space, "action_space": TURN}


def camera_sees(shape, data, **kwargs):
    replies = iter(
        [one_agent({"eye_2d": {"size": shape}}), {"type": "reset", "obs": [{"eye_2d": data.hex()}]}]
    )
    with editor(lambda message: next(replies), **kwargs) as (env, _):
        return env.buffers["agent"].obs["obs.eye_2d"][0], env.info.warnings


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_the_cameras_pixels_become_its_declared_channels(mode):
    picture = Image.new(mode, (40, 36), "red")
    picture.putpixel((5, 2), (1, 2, 3))
    seen, warnings = camera_sees([len(mode), 36, 40], picture.tobytes())
    assert seen[:3, 2, 5].tolist() == [1, 2, 3] and seen[:3].mean((1, 2)).round().tolist() == [255, 0, 0]
    raw, raw_warnings = camera_sees([len(mode), 36, 40], picture.tobytes(), raw_images=True)
    assert raw.tobytes() == picture.tobytes() and "scrambled" in raw_warnings[0] and not warnings


def test_the_order_of_a_games_own_image_must_be_given():
    with pytest.raises(pj.UsageError, match=r"Set env\.kwargs\.pixel_order=interleaved"):
        camera_sees([3, 1, 2], bytes(range(6)))
    for order, values in {"interleaved": [0, 3, 1, 4, 2, 5], "planar": [0, 1, 2, 3, 4, 5]}.items():
        assert camera_sees([3, 1, 2], bytes(range(6)), pixel_order=order)[0].ravel().tolist() == values


class EndsAsItResets:
    """The plugin's Sync node, in a game whose reset is its game over. An episode pays 1 at each step."""

    def __init__(self, length):
        self.length, self.age, self.reward, self.done = length, 0, 0, False

    def set_done_false(self):
        self.done = False

    def zero_reward(self):
        self.reward = 0

    def __call__(self, message):
        match message["type"]:
            case "env_info":
                return one_agent({"obs": {"size": [1]}})
            case "call":
                return {"type": "call", "returns": [getattr(self, message["method"])()]}
            case "reset":
                self.age, self.reward, self.done = 0, -5, True
                return {"type": "reset", "obs": [{"obs": [0]}]}
        self.age = (self.age + 1) % self.length
        outcome = {"reward": [self.reward + 1], "done": [self.done or not self.age]}
        self.reward, self.done = 0, False
        return {"type": "step", "obs": [{"obs": [self.age]}], **outcome}


@pytest.mark.parametrize("length", [1, 20])
def test_the_ending_that_a_reset_leaves_is_no_episode(length):
    with editor(EndsAsItResets(length), answers_calls=True) as (env, _):
        assert opening.random_play(env, 3).returns.tolist() == [length] * 3


def test_a_macos_app_is_a_build_and_no_project(tmp_path):
    (folder := tmp_path / "Game.app/Contents/MacOS").mkdir(parents=True)
    for name in (".DS_Store", "Core.dylib", "My Game"):
        (folder / name).write_text(f"#!/bin/sh\necho {name} got $@")
        (folder / name).chmod(0o644 if name == ".DS_Store" else 0o755)
    with pytest.raises(TrainingError, match=r"My Game got --headless .*--port="):
        opening.for_playing(id=f"godot:{tmp_path / 'Game.app'}")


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


@needs_godot
def test_the_real_engine_plays_our_game(tmp_path):
    shutil.copytree("envs/godot_catch", tmp_path / "game")
    settings = [f"env.id=godot:{tmp_path / 'game'}", "env.num_envs=2", "total_steps=4096"]
    pj.Trainer(None, pj.load_config("envs/godot_catch.yaml", settings), run := tmp_path / "run").run()
    assert 0 < small.rows(run)[0]["env/caught"] < 0.5 and (run / "policy.godot.onnx").exists()
