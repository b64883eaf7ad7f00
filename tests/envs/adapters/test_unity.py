"""These tests train and play the stand-in game, which `bench.unity_protocol` checks against mlagents-envs."""

import json
import socket
import subprocess

import jax
import numpy as np
import psutil
import pytest

import ppo_jax as pj
from bench import unity_game
from ppo_jax import train as train_command
from ppo_jax.diagnose import __main__ as diagnose
from ppo_jax.envs.adapters import game_copy
from ppo_jax.errors import TrainingError
from tests import processes
from tests.envs import opening
from tests.envs.adapters import unity_editor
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
    return opening.for_playing(id=f"unity:{build}", kwargs={"arguments": list(arguments)}, **settings)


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
        at_random = opening.random_play(env, 50, "Seeker").returns.mean()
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
        ["--package", "2.0.1", "--camera", "--teams", "--agents", 8, "--late", 60, "--report", str(report)],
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
        shipped = unity_editor.game(
            "--package", "2.0.1", "--camera", "--model", run / f"policy-{name}.unity.onnx"
        )
        assert -0.8 <= round(unity_game.infer(shipped, shipped.options, episodes=10), 6) <= 1


def test_a_group_reward_is_added_to_each_members_own(build):
    with opened(build, "--teams", "--together", "--agents", 2) as env:
        agents = env.buffers["Seeker"]
        while not agents.done.any():
            agents.actions["action.continuous"][:] = (
                np.sign(agents.obs["obs.1"][:, :1]) * (agents.team == 0)[:, None]
            )
            agents.actions["action.discrete"][:] = agents.obs["obs.0"][:, 0].argmax(1)[:, None]
            env.step()
    assert agents.done.all() and agents.reward.tolist() == [1 + 1, -1]


def decisions(file):
    return int(file.read_text())


MEMORY = {"hidden": [8], "memory": {"size": 4, "sequence_length": 64}}


@pytest.mark.parametrize(
    ("arguments", "steps", "network", "waiting"),
    [
        (["--agents", 20], 1024, MEMORY, 20 * 65),
        (["--agents", 9], 512, MEMORY | {"memory": {"size": 4, "sequence_length": 8}}, 9 * 9),
        (["--agents", 125, "--together"], 100, {"hidden": [8]}, 2 * 125),
        (["--agents", 2, "--grow-to", 300], 256, {"hidden": [8]}, 2 * 300),
    ],
    ids=["long-sequences", "memory", "small-buffer", "growing"],
)
def test_any_population_trains_with_any_buffer_and_a_step_is_a_decision(
    build, tmp_path, arguments, steps, network, waiting
):
    arguments, total = [*arguments, "--count", str(count := tmp_path / "count")], 4096 // steps * steps
    ppo = {"rollout_steps": steps, "minibatches": 2, "epochs": 1}
    result = train(build, tmp_path / "run", arguments, total_steps=total, ppo=ppo, network=network)
    assert (result.status, result.step) == ("finished", total)
    # Each agent may have an open decision, and a part of a sequence that waits for the rest.
    assert total <= decisions(count) <= total + waiting
    assert all(row["policy_loss"] is not None for row in small.rows(tmp_path / "run"))


def test_a_late_behavior_has_its_own_settings_with_one_agent_in_each_copy(build, tmp_path):
    behaviors = {"Late_Comer": {"network": {"hidden": [3]}}, "Elsewhere": {"frozen": True}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppo_jax.envs.opener._STEPS_TO_WAIT", 20)
        arguments, ppo = ["--agents", 1, "--late", 100, "--goal", "Late Comer"], {"rollout_steps": 64}
        train(
            build,
            run := tmp_path / "run",
            arguments,
            env={"num_envs": 2},
            behaviors=behaviors,
            ppo=ppo,
            total_steps=512,
        )
    weights = pj.load_jax_policy(run, behavior="Late_Comer").params["params"]
    assert 16 not in {size for leaf in jax.tree.leaves(weights) for size in leaf.shape}
    assert "goal" in weights["actor"] and "entities_0" not in weights["actor"]  # as its own sensors ask
    losses = [row.get("Late_Comer/policy_loss") for row in small.rows(run)]
    assert losses[0] is None and losses[-1] is not None


@pytest.fixture
def launches(build):
    """Returns how often the build has been started."""
    log = build.with_name("launches")
    build.write_text(build.read_text().replace("\n", f"\necho >> '{log}'\n", 1))
    return lambda: len(log.read_text()) if log.exists() else 0


def test_printing_the_config_launches_no_game_and_each_seed_launches_one(build, launches, tmp_path, capsys):
    words = [f"env.id=unity:{build}", "total_steps=256", "network.hidden=[8]", f"--run-dir={tmp_path}/runs"]
    assert train_command.main([*words, "--print-config"]) == 0 and launches() == 0
    printed = capsys.readouterr().out
    assert "profile: unity" in printed and "num_envs: 1" in printed
    assert train_command.main([*words, "--seeds", "2"]) == 0 and launches() == 2


def test_arguments_without_commas_are_pointed_out(build, capsys):
    words = [f"env.id=unity:{build}", "--print-config"]
    assert train_command.main([*words, "env.kwargs.arguments=--agents 3"]) == 2
    assert "[--agents, 3]" in capsys.readouterr().err
    assert train_command.main([*words, "env.kwargs.arguments=[--agents 3]"]) == 0
    assert "'--agents 3' as one argument" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "did not answer for 3 s"),
        ("stop", "exited with status 0"),
        ("nonsense", "not one of ML-Agents"),
        ("nan", r"obs.1\[0\] = nan.*sensor VectorSensor of Seeker"),
        ("short", "sent 1 values for the sensor VectorSensor, which has 2"),
        ("version", "speaks version 2.0.0"),
    ],
)
def test_a_fault_is_named(build, fault, message):
    arguments = ["--fault", fault, "--fault-at", 3]
    with pytest.raises(TrainingError, match=message), opened(build, *arguments, timeout_seconds=3) as env:
        opening.random_play(env, 10, "Seeker")


def test_a_message_past_the_limit_is_refused(build, monkeypatch):
    monkeypatch.setattr(game_copy, "MAX_MESSAGE_BYTES", 500)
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
        settings = {"id": "unity:editor", "kwargs": {"port": port}}
        with pytest.raises(pj.UsageError, match=f"port {port}: Address already in use"):
            opening.for_playing(**settings)
    editor = processes.start([build, "--mlagents-port", str(port), "--fault", "stop", "--fault-at", "4"])
    with opening.for_playing(**settings) as env:
        (listening,) = [
            x.laddr.ip for x in psutil.Process().net_connections() if x.laddr.port == port and not x.raddr
        ]
        assert listening.endswith("127.0.0.1")
        with pytest.raises(TrainingError, match="left Play mode"):
            opening.random_play(env, 10, "Seeker")
    assert editor.wait(10) == 0
