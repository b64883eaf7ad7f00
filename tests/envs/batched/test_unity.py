"""These tests train and play the stand-in game, which `bench.unity_protocol` checks against mlagents-envs."""

import contextlib
import json
import socket
import subprocess

import numpy as np
import psutil
import pytest

import ppo_jax as pj
from bench import unity_game
from ppo_jax.config.schema import EnvConfig
from ppo_jax.diagnose import __main__ as diagnose
from ppo_jax.envs.batched import game
from ppo_jax.envs.batched.unity.env import UnityEnv
from ppo_jax.errors import TrainingError
from ppo_jax.inference.batched import BatchedPlayer, open_batched_env, play_episodes
from tests import processes
from tests.training import small
from tests.training.features import reported


@pytest.fixture(autouse=True)
def no_game_is_left():
    yield
    processes.end_all()  # those that a test started itself
    children = [x for x in psutil.Process().children(recursive=True) if x.status() != psutil.STATUS_ZOMBIE]
    assert not [x for x in children if "--mlagents-port" in x.cmdline()]


@pytest.fixture
def build(tmp_path):
    return unity_game.write_build(tmp_path)


def opened(build, *arguments, **settings):
    config = EnvConfig(id=f"unity:{build}", kwargs={"arguments": list(arguments)}, **settings)
    return contextlib.closing(open_batched_env(config, 0))


def train(build, run, arguments, kwargs=(), **settings):
    env = {"id": f"unity:{build}", "kwargs": {"arguments": arguments, **dict(kwargs)}} | settings.pop(
        "env", {}
    )
    defaults = {"network": {"hidden": [16]}, "ppo": {"rollout_steps": 256, "learning_rate": 0.01}}
    return pj.Trainer(None, pj.Config(env=env, **defaults | settings), run).run()


def test_it_learns_and_its_unity_model_plays_the_game(unity_run, capsys):
    build = unity_run.with_name("Seek.x86_64")
    in_game = float(subprocess.check_output([build, "--model", unity_run / "policy.unity.onnx"]))
    with opened(build) as env:
        at_random = play_episodes(BatchedPlayer(env, {}, 0), "Seeker", 50).stats["Seeker"].returns.mean()
    assert at_random < 0 and in_game > 0.8  # the best policy earns 0.9
    assert small.rows(unity_run)[-1]["env/Seek/Arrived"] > 0.95
    fast = reported(capsys, "evaluate", unity_run, "--episodes", 30, "--time-scale", 20)
    real_time = reported(capsys, "evaluate", unity_run, "--episodes", 30)
    assert fast["episode_return"] > 0.8 and real_time["episode_return"] < 0 and real_time["time_scale"] == 1


def test_diagnose_finds_a_game_that_depends_on_its_time_scale(unity_run, capsys):
    assert diagnose.main([str(unity_run), "--json"]) == 1
    assert [x["cause"] for x in json.loads(capsys.readouterr().out)["findings"]] == ["time_scale"]
    assert diagnose.main([str(unity_run), "env.kwargs.arguments=[]"]) == 0


def test_two_builds_with_cameras_memory_teams_a_curriculum_and_a_late_behavior(build, tmp_path, capsys):
    report, run = tmp_path / "report", tmp_path / "run"
    lessons = [
        {"params": {"spread": 0.5}, "until": {"measure": "progress", "at_least": 0.5}},
        {"params": {"spread": {"uniform": [0.75, 1]}}},
    ]
    result = train(
        build,
        run,
        ["--camera", "--teams", "--agents", 8, "--late", 60, "--report", str(report)],
        {"graphics": False, "time_scale": 5},
        env={"num_envs": 2},
        network={"hidden": [8], "cnn": "none", "memory": {"size": 4, "sequence_length": 4}},
        total_steps=4 * 512,
        curriculum=lessons,
        self_play={"behavior": "Seeker", "latest_share": 0},
    )
    assert result.status == "finished" and "Late_Comer has appeared" in capsys.readouterr().out
    rows = small.rows(run)
    assert [row["step"] for row in rows] == [512 * n for n in range(1, 5)]
    assert rows[-1]["elo"] != 1200 and rows[-1]["Late_Comer/episodes"] > 0 and rows[-1]["lesson"] == 1
    sent = set(report.read_text().splitlines())
    assert sent == {'{"time_scale": 5.0}', '{"spread": [0.5, 0.5]}', '{"spread": [0.75, 1.0]}'}
    for name in ("Seeker", "Late_Comer"):
        subprocess.run([build, "--camera", "--model", run / f"policy-{name}.unity.onnx"], check=True)


def test_a_group_reward_is_added_to_each_members_own(build):
    with opened(build, "--teams", "--together", "--agents", 2) as env:
        exchange = env.reset()
        while not exchange.endings:
            asking = exchange.decisions["Seeker"]
            moves = np.sign(asking.obs["obs.1"][:, :1]) * (asking.team == 0)[:, None]
            keys = asking.obs["obs.0"][:, 0].argmax(1)[:, None]
            exchange = env.step({"Seeker": {"action.continuous": moves, "action.discrete": keys}})
    endings = exchange.endings["Seeker"]
    assert dict(zip(endings.slots, endings.reward, strict=True)) == {0: 1 + 1, 1: -1}


def test_a_crash_saves_the_run_and_shows_the_games_output(build, tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)exited with status 3.*NullReferenceException"):
        train(build, tmp_path / "run", ["--fault", "crash", "--fault-at", 100], total_steps=10**5)
    assert small.steps(tmp_path / "run")[-1] >= 256


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "did not answer for 3 s"),
        ("stop", "exited with status 0"),
        ("nonsense", "not one of ML-Agents"),
        ("nan", "NaN or infinity from the sensor VectorSensor"),
        ("short", "sent 1 values for the sensor VectorSensor, which has 2"),
        ("version", "speaks version 2.0.0"),
    ],
)
def test_a_fault_is_named(build, fault, message):
    arguments = ["--fault", fault, "--fault-at", 3]
    with pytest.raises(TrainingError, match=message), opened(build, *arguments, timeout_seconds=3) as env:
        play_episodes(BatchedPlayer(env, {}, 0), "Seeker", 10)


def test_a_message_past_the_limit_is_refused(build, monkeypatch):
    monkeypatch.setattr(game, "MAX_MESSAGE_BYTES", 500)
    with pytest.raises(TrainingError, match="and the limit is 500"), opened(build) as env:
        env.reset()


def test_a_camera_needs_a_choice_of_graphics(build):
    with (
        pytest.raises(pj.UsageError, match=r"Set env\.kwargs\.graphics=true"),
        opened(build, "--camera") as env,
    ):
        env.reset()


def test_an_editor_needs_a_free_port_and_may_leave_play_mode(build):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = EnvConfig(id="unity:editor", kwargs={"port": port})
        with pytest.raises(pj.UsageError, match=f"port {port}: Address already in use"):
            open_batched_env(settings, 0)
    editor = processes.start([build, "--mlagents-port", str(port), "--fault", "stop", "--fault-at", "2"])
    with contextlib.closing(UnityEnv("editor", "unity:editor", settings, 0)) as env:
        (listening,) = [
            x.laddr.ip for x in psutil.Process().net_connections() if x.laddr.port == port and not x.raddr
        ]
        assert listening.endswith("127.0.0.1")
        with pytest.raises(TrainingError, match="left Play mode"):
            play_episodes(BatchedPlayer(env, {}, 0), "Seeker", 10)
    assert editor.wait(10) == 0
