"""A game's copy that is lost is started again, and a NaN costs one agent's episode."""

import json
import shlex
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import grpc
import numpy as np
import psutil
import pytest

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.envs.adapters import game
from ppo_jax.envs.faults import EnvFailed
from ppo_jax.envs.host.random import RandomPlay
from tests.envs import opening
from tests.envs.adapters import godot_editor, unity_editor
from tests.envs.adapters.test_unity import build, no_game_is_left, train  # noqa: F401
from tests.training import small

# ruff: noqa: F811


def running(flag="--mlagents-port"):
    """Returns the processes of the copies, in the order in which they were started."""
    children = [x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE]
    return sorted(
        (x for x in children if flag in " ".join(x.cmdline())), key=lambda x: (x.create_time(), x.pid)
    )


def played(env, max_rate=1, steps=game.FIRST_STEPS):
    env.survive_faults(max_rate)
    play = RandomPlay(env, 0)
    for _ in range(steps):
        play.step()
    return play


@pytest.mark.parametrize(
    ("sent", "cause"), [("SIGKILL", "was ended by signal 9"), ("SIGSTOP", "did not answer")]
)
def test_only_the_lost_copy_starts_again_with_a_new_seed_and_its_lesson(build, tmp_path, sent, cause):
    report, seeds = tmp_path / "report", tmp_path / "seeds"
    arguments = ["--agents", 2, "--together", "--report", str(report), "--seeds", str(seeds)]
    settings = {"id": f"unity:{build}", "num_envs": 2, "kwargs": {"arguments": arguments, "time_scale": 7}}
    with opening.for_playing(params={"spread": 9}, **settings) as env:
        play, (first, second) = played(env), running()
        env._copies[1]._timeout = 0.3
        agents = env.buffers["Seeker"]
        report.write_text("")
        second.send_signal(getattr(signal, sent))
        play.step()
        assert agents.faulted.tolist() == agents.done.tolist() == [0, 0, 1, 1] and agents.decides.all()
        np.testing.assert_allclose(agents.reward, [-0.02, -0.02, 0, 0])
        assert (agents.obs["obs.1"][:, 1] == 0).tolist() == [0, 0, 1, 1]  # where a new episode begins
        play.step()
        assert not agents.done.any() and env.faults.episodes == 2
        assert env.faults.first.cause.startswith(f"Copy 2 of unity:Seek.x86_64 {cause}")
        assert len(running()) == 2 and running()[0] == first and not second.is_running()
    assert list(map(json.loads, report.read_text().splitlines())) == [{"time_scale": 7}, {"spread": [9, 9]}]
    assert len(set(seeds.read_text().split())) == 3


def test_training_with_memory_survives_crashes_and_nans_and_the_first_is_replayed(build, tmp_path, capsys):
    run, report = tmp_path / "run", tmp_path / "report"
    arguments = ["--fault", "crash", "--fault-at", 200, "--nan-share", 0.05, "--report", str(report)]
    result = train(
        build,
        run,
        arguments,
        env={"max_fault_rate": 0.9},
        network={"hidden": [8], "memory": {"size": 4, "sequence_length": 4}},
        curriculum=[
            {"params": {"spread": 0.5}, "until": {"measure": "progress", "at_least": 0.1}},
            {"params": {"spread": 0.75}},
        ],
        total_steps=4096,
    )
    rows = small.rows(run)
    assert (result.status, result.step, rows[-1]["undone_updates"]) == ("finished", 4096, 0)
    assert all(np.isfinite(row["policy_loss"]) and np.isfinite(row["value_loss"]) for row in rows)
    sent = [json.loads(line) for line in report.read_text().splitlines()]
    after_a_crash = sent[sent.index({"spread": [0.75, 0.75]}) + 1 :]
    crashes = len(after_a_crash) // 2
    assert crashes >= 2 and after_a_crash == [{"time_scale": 20}, {"spread": [0.75, 0.75]}] * crashes
    assert 9 * crashes < rows[-1]["env_faults"] < 12 * crashes + 40
    assert "That is the sensor VectorSensor of Seeker" in capsys.readouterr().err
    assert (
        main(["replay", str(run)]) == 1
        and "Now, unity:Seek.x86_64 gave obs.1[1] = nan" in capsys.readouterr().out
    )


def test_a_nan_costs_its_agents_episode_in_which_the_game_still_gets_allowed_actions():
    shipped, settings = unity_editor.editor("--agents", 12, "--nan-share", 0.5)  # it asserts that they are
    with opening.for_playing(**settings) as env:
        play, agents, sound = played(env, steps=0), env.buffers["Seeker"], 0
        earlier = len(shipped.returns)
        while len(shipped.returns) < 100:
            play.step()
            sound += (agents.done & ~agents.faulted).sum()
            assert np.isfinite(agents.obs["obs.1"]).all()
        waiting = sum(x.age >= x.nan_from for x in shipped.agents)
        assert env.faults.episodes > 25 and sound > 25
        assert 0 <= sound + env.faults.episodes - (len(shipped.returns) - earlier) <= waiting


def test_an_exclusive_game_stops_at_its_first_crash_saved_and_with_its_output(build, tmp_path):
    with pytest.raises(EnvFailed, match=r"(?s)exited with status 3.*NullReferenceException.*env\.exclusive"):
        train(build, tmp_path / "run", ["--fault", "crash", "--fault-at", 100], env={"exclusive": True})
    assert small.steps(tmp_path / "run")[-1] >= 256


def test_a_game_that_fails_from_the_start_is_not_started_again(build, tmp_path):
    arguments = ["--fault", "crash", "--fault-at", 5, "--seeds", str(seeds := tmp_path / "seeds")]
    with pytest.raises(pj.TrainingError, match="exited with status 3"):
        train(build, tmp_path / "run", arguments)
    assert len(seeds.read_text().split()) == 1


def test_an_editor_that_is_started_again_is_told_so():
    crashing, settings = unity_editor.editor()
    with opening.for_playing(**settings) as env:
        play = played(env, steps=1)
        crashing.tick = Mock(side_effect=grpc.RpcError)  # which ends its thread without a farewell
        unity_editor.press_play(settings["kwargs"]["port"])
        with pytest.raises(EnvFailed, match=r"started again after a crash\..*rerun the command"):
            play.step()


@pytest.fixture
def godot(tmp_path):
    """Yields two copies of a Godot game that have played for a while, their player, and the build."""
    path, script = tmp_path / "game.x86_64", Path(__file__).with_name("godot_build.py")
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(script)])} "$@"\n')
    path.chmod(0o755)
    with opening.for_playing(id=f"godot:{path}", num_envs=2) as env:
        yield env, played(env, max_rate=0.1, steps=18), path
    assert not running("--env_seed")


def test_a_godot_copy_starts_again_until_that_is_too_often(godot):
    env, play, _ = godot
    agents = env.buffers["agent"]
    running("--env_seed")[0].kill()
    play.step()
    assert agents.faulted.tolist() == [1, 1, 0, 0] and agents.reward.tolist() == [0, 0, 1, 1]
    seeds, ages = agents.obs["obs"].T.tolist()
    assert seeds[0] == seeds[1] != 0 and seeds[2:] == [1, 1] and ages == [0, 0, 1, 1]
    play.step()
    assert agents.obs["obs"][:, 1].tolist() == [1, 1, 2, 2] and not agents.done.any()
    with pytest.raises(EnvFailed, match=r"signal 9.*env\.max_fault_rate is 0\.1") as raised:
        for _ in range(60):
            for process in running("--env_seed"):
                process.kill()
            play.step()
    assert raised.value.fault.replay["steps"] == 19  # the first, as no later one can be replayed


def test_a_copy_that_will_not_start_again_stops_the_run(godot, monkeypatch):
    env, play, _ = godot
    monkeypatch.setattr(env, "_command", lambda *_: ["sh", "-c", "echo No licence; exit 4"])
    env.survive_faults(1)
    running("--env_seed")[0].kill()
    with pytest.raises(EnvFailed, match=r"(?s)status 4.*No licence.*in 10 tries"):
        play.step()


def test_a_game_that_was_rebuilt_is_not_started_in_the_old_ones_stead(godot):
    _, play, path = godot
    path.with_suffix(".pck").write_text("another level")
    running("--env_seed")[0].kill()
    with pytest.raises(pj.TrainingError, match=r"signal 9\. It is not started again.*files have changed"):
        play.step()


@pytest.mark.parametrize("written", ["nan", "-nan", "inf", "-inf", "null", "1e99999"])
@pytest.mark.parametrize("place", ["obs", "reward"])
def test_each_way_in_which_godot_writes_nan_is_a_fault_of_one_agent(written, place):
    actions = {"go": {"size": 1, "action_type": "continuous"}}
    described = {"n_agents": 2, "observation_space": {"banana": {"size": [1]}}, "action_space": actions}

    def answer(message):
        if message["type"] == "env_info":
            return {"type": "env_info", **described}
        kind = "reset" if message["type"] == "reset" else "step"
        value = {"obs": 1, "reward": 1} | ({place: "?"} if kind == "step" else {})
        obs = [{"banana": [value["obs"]]}, {"banana": [2]}]
        reply = {
            "type": kind,
            "obs": obs,
            "reward": [value["reward"], 3],
            "done": [False] * 2,
            "info": [{}] * 2,
        }
        return json.dumps(reply).replace('"?"', written).encode()

    with godot_editor.editor(answer) as (env, _):
        played(env, steps=1)
        agents = env.buffers["agent"]
        assert agents.faulted.tolist() == [1, 0] and agents.decides.tolist() == [0, 1]
        assert (agents.reward.tolist(), agents.obs["obs.banana"][1]) == ([0, 3], 2)
