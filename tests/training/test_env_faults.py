"""A run survives its env's faults, says so, resumes exactly, and can replay the first."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import ppo_jax as pj
from ppo_jax import evaluate, replay, status
from ppo_jax.algo.metrics import FAULT_COUNTS, FAULT_PREFIX, NAN_SOURCES
from ppo_jax.errors import Diverged
from tests.training import fake, small
from tests.training.small import BATCH


class Blowing(pj.Env):
    """It pays 1 for each of 5 steps, and its state blows up at random."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))
    default_params = {"chance": 0.01}

    def reset(self, key, params):
        return {"x": jnp.zeros(1), "key": key}, pj.TimeStep(jnp.zeros(1))

    def step(self, key, state, action, params):
        x = (state["x"] + action) / (jax.random.uniform(key) >= params["chance"])
        return state | {"x": x}, pj.TimeStep(x, 1.0)


ENVS = {
    "jax": {"id": f"{__file__}:Blowing", "max_episode_steps": 5},
    "host": {"id": "tests/envs/host/walker.py:Flaky", "max_episode_steps": None, "workers": 0},
}


@pytest.mark.parametrize("kind", ENVS)
def test_a_run_goes_on_tells_resumes_exactly_and_replays(tmp_path, kind, capsys):
    settings = {"env": ENVS[kind], "total_steps": 4 * BATCH, "eval": {"episodes": 60}}
    whole = tmp_path / "whole"
    assert small.train(whole, settings).status == "finished"
    out, err = capsys.readouterr()
    rows, (evaluation,) = small.rows(whole), small.rows(whole, "eval.jsonl")
    assert 0 < rows[0]["env_faults"] < rows[-1]["env_faults"] < 25 and rows[-1]["undone_updates"] == 0
    assert {row["episode_return"] for row in (*rows, evaluation)} == {5}
    assert evaluation["episodes_faulted"] > 60 - evaluation["episodes"] > 0  # the test round has more
    assert f"faults    {rows[-1]['env_faults']} episodes" in out and f"ppo-jax replay {whole}" in out
    assert re.search(
        r"gave an observation that is NaN or infinite, in env \d at step \d+|copy \d for training", err
    )
    assert "of its episodes, for a fault of the env" in err

    small.train(parts := tmp_path / "parts", settings, stop_at_step=2 * BATCH)
    small.train(parts, settings)
    small.assert_same(parts, whole)

    capsys.readouterr()
    assert replay.main([str(whole)]) == 1
    now = capsys.readouterr().out.partition("Now, ")[2]
    if kind == "jax":
        assert "in agent.obs" in now and "Its state is finite" in now and "is in state.x" in now
    else:
        assert "= nan" in now or "The solver has diverged" in now
        assert replay.main([str(whole), "--env", "tests/envs/host/walker.py:Walker"]) == 0
    assert evaluate.main([str(whole), "--json"]) == 0
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert report["episode_return"] == 5 and report["episodes_faulted"] == 100 - report["episodes"] > 0


def test_evaluate_survives_the_crash_of_an_env_that_had_faults_in_training(tmp_path, capsys):
    small.train(
        tmp_path,
        {"env": ENVS["host"] | {"workers": None}, "total_steps": 2 * BATCH, "eval": {"enabled": False}},
    )
    assert status.main([str(tmp_path)]) == 0
    assert f"faults    {small.rows(tmp_path)[-1]['env_faults']} episodes" in capsys.readouterr().out
    dying = ["--env", "tests/envs/host/walker.py:Walker", "env.kwargs.faults={3/2: die}"]
    assert evaluate.main([str(tmp_path), "--episodes=20", "--seed=0", "--no-sample", *dying]) == 0
    assert (
        "19 episodes of 5 steps, with the most likely actions.\n1 more ended in a fault"
        in capsys.readouterr().out
    )


def scripted(monkeypatch, faults=None, undone=()):
    """Has the fake program report so many faults by iteration, among 16 episodes, and undo some updates."""
    advance = fake.Program.advance

    def with_faults(self, count):
        numbers = self.iteration + 1 + np.arange(count)
        (metrics,) = advance(self, count)
        faulted = np.array([(faults or {}).get(number, 0) for number in numbers])
        metrics[FAULT_COUNTS] = np.stack([faulted, 16 - faulted], 1)
        metrics["agent"][np.isin(numbers, undone), 0] = NAN_SOURCES.index("gradients")
        first = {"mark": np.float32(np.nan), "step": np.int32(2), "env": np.int32(5)}
        return [metrics | {FAULT_PREFIX + name: x for name, x in first.items()}]

    monkeypatch.setattr(fake.Program, "advance", with_faults)


@pytest.mark.parametrize(("limit", "faults"), [(0.1, dict.fromkeys(range(3, 99), 16)), (0, {3: 1})])
def test_too_many_faults_stop_the_run_saved_and_a_higher_limit_continues_it(
    tmp_path, monkeypatch, limit, faults
):
    scripted(monkeypatch, faults)
    cause = rf"a reward that is NaN or infinite, in env 5 at step {2 * BATCH + 3 * 8}\..*_rate( is |=){limit}"
    with pytest.raises(pj.TrainingError, match=cause):
        fake.train(tmp_path, {"env": {"max_fault_rate": limit}})
    last = small.rows(tmp_path)[-1]
    assert 3 <= last["iteration"] < 24 and small.steps(tmp_path)[-1] == last["step"]
    assert small.record(tmp_path)["status"] == "failed" and (tmp_path / "fault.npz").exists()
    assert fake.train(tmp_path, {"env": {"max_fault_rate": 1}}).status == "finished"
    assert small.rows(tmp_path)[-1]["env_faults"] == sum(faults.get(number, 0) for number in range(25))


def test_undone_updates_are_counted_and_five_in_a_row_stop_the_run(tmp_path, monkeypatch, capsys):
    scripted(monkeypatch, undone=[2, 3, 4, 5, 7, 14, 15, 16, 17, 18])
    fake.train(tmp_path, stop_at_step=13 * BATCH)
    out, err = capsys.readouterr()
    assert err.count("That update is undone") == 1 and "undone    5 updates" in out
    with pytest.raises(Diverged, match=r"in the gradients, .* step 4,608 and in the 4 before it. Lower ppo"):
        fake.train(tmp_path)
    assert small.rows(tmp_path)[-1]["undone_updates"] == 9 and small.steps(tmp_path)[-1] < 18 * BATCH


def test_an_exclusive_env_stops_at_its_first_fault(tmp_path):
    env = ENVS["host"] | {"exclusive": True, "num_envs": 1}
    with pytest.raises(pj.TrainingError, match="The first fault stops it"):
        small.train(tmp_path, {"env": env})
    assert small.steps(tmp_path) and (tmp_path / "fault.npz").exists()


def test_replay_names_what_it_lacks(fake_run, capsys):
    assert replay.main([str(fake_run)]) == 2 and "has saved no fault" in capsys.readouterr().err
    shutil.copy(fake_run / "run.json", fake_run / "fault.npz")
    assert replay.main([str(fake_run)]) == 2 and "is not an .npz file" in capsys.readouterr().err
