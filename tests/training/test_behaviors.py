import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_tag_v4
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.loggers.curves import read_curves
from ppo_jax.run.timeline import final_step
from tests.known_envs import Shifts
from tests.training import small
from tests.training.features import reported, trained_twice
from tests.training.small import BATCH
from tests.watch.serving import call, viewer, wait_for

SETTINGS = {
    "total_steps": 80 * BATCH,
    "ppo": {"gamma": 0.5, "stagger": False},
    "env": {"id": "tests/known_envs.py:Shifts", "max_episode_steps": 4},
    "checkpoint": {"every_steps": 20 * BATCH, "keep_last": 9},
    "eval": {"every_steps": 40 * BATCH},
    "behaviors": {"boss": {"total_steps": 20 * BATCH, "network": {"hidden": [3]}}},
}


@pytest.fixture(scope="module")
def shifts(tmp_path_factory):
    return trained_twice(tmp_path_factory.mktemp("shifts"), SETTINGS)


def weights(run, behavior, which="latest"):
    prefix = f"learners.{behavior}.weights."
    return {
        name.removeprefix(prefix): x for name, x in small.state(run, which).items() if name.startswith(prefix)
    }


def test_absent_agents_add_nothing_and_each_ending_has_its_value(shifts):
    # Worker 0 earns 1 + 1/2 or 1, and cannot tell which. Worker 1 is only truncated: v = 1 + v / 2.
    value = pj.load_policy(shifts, behavior="worker").outputs([[0], [1]])["value"]
    assert_allclose(value, [1.25, 2], atol=0.05)
    own = weights(shifts, "worker")  # in each episode worker 0 is seen twice, and worker 1 three times
    assert own["obs_moments.obs.count"] == 80 * BATCH * 5 / 4
    assert_allclose([own["obs_moments.obs.mean"][0], own["obs_moments.obs.var"][0]], [0.6, 0.24], 1e-4)
    for row in small.rows(shifts):
        assert (row["worker/episode_return"], row["worker/episode_length"]) == (2.5, 2.5)
        assert (row["worker/env/pay"], row["worker/episodes"], row["boss/episode_return"]) == (12.5, 128, 8)
    assert small.rows(shifts, "eval.jsonl")[-1]["worker/episode_return"] == 2.5


def test_a_behavior_rests_after_its_own_budget(shifts):
    np.testing.assert_equal(weights(shifts, "boss", 20 * BATCH), weights(shifts, "boss"))
    rates = [row["boss/learning_rate"] for row in small.rows(shifts)]
    assert_allclose(rates, 0.01 * np.maximum(1 - np.arange(80) / 20, 0), atol=1e-8)
    assert weights(shifts, "boss")["params.actor.dense_0.kernel"].shape == (1, 3)


def test_a_run_ends_with_the_longest_budget_of_its_behaviors_and_keeps_their_schedules(shifts, tmp_path):
    behaviors = SETTINGS["behaviors"] | {"worker": {"total_steps": 10 * BATCH}}
    result = small.train(tmp_path, SETTINGS | {"behaviors": behaviors})
    assert (result.status, result.step) == ("finished", 20 * BATCH)
    rates = [[row["boss/learning_rate"] for row in small.rows(run)] for run in (tmp_path, shifts)]
    assert rates[0] == rates[1][:20]


def test_a_behavior_that_the_env_has_not_shown_keeps_no_run_going():
    config = pj.Config(
        total_steps=900, behaviors={"here": {"total_steps": 50}, "there": {"total_steps": 700}}
    )
    shown = (["here"], ["here", "there"], ["here", "unnamed"])
    assert [final_step(config, behaviors) for behaviors in shown] == [50, 700, 900]


def test_a_frozen_behavior_keeps_the_weights_of_another_run(shifts, tmp_path):
    behaviors = {"worker": {"frozen": True, "init_from": str(shifts)}, "boss": {"total_steps": None}}
    small.train(
        tmp_path, SETTINGS | {"behaviors": behaviors, "total_steps": 2 * BATCH, "eval": {"enabled": False}}
    )
    np.testing.assert_equal(weights(tmp_path, "worker"), weights(shifts, "worker"))
    assert small.rows(tmp_path)[-1]["boss/grad_norm"] > 0


def test_evaluate_plot_record_and_the_viewer_take_several_behaviors(shifts, tmp_path, capsys):
    report = reported(capsys, "evaluate", shifts, "--episodes", 2, "--compare")
    assert {name: own["episode_return"] for name, own in report["behaviors"].items()} == {
        "worker": 2.5,
        "boss": 8,
    }
    assert report["compare"]["first_difference"] is None
    assert [group.label for group in read_curves([shifts], "episode_return", False)] == [
        "whole: boss",
        "whole: worker",
    ]
    assert main(["record", str(shifts), "--behavior=worker", "--episodes=1", f"-o{tmp_path}/d.npz"]) == 0
    demos = np.load(tmp_path / "d.npz")
    assert (demos["obs"][:, 0].tolist(), demos["ended"].tolist()) == ([0, 0, 1, 1, 1], [0, 1, 0, 0, 1])
    with viewer(shifts) as url:
        assert wait_for(url, lambda state: state["seats"][0]["branches"])["behaviors"] == ["worker", "boss"]
        call(f"{url}api/control", {"behavior": "boss"})
        wait_for(url, lambda state: state["seats"][0]["continuous"] and state["seats"][0]["last_return"] == 8)
        assert call(f"{url}api/curve")["training"][0][1] == 8


def broken(report=Shifts.report, **members):
    return type("Broken", (Shifts,), {"report": report, **members})()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Shifts(), {"behaviors": {"workers": {"frozen": True}}}, "Did you mean worker"),
        (Shifts(), {"behaviors": {name: {"frozen": True} for name in Shifts.behaviors}}, "nothing to train"),
        (Shifts(), {"self_play": {"behavior": "boss"}}, "even number of agents"),
        (broken(lambda self, t: {"boss": pj.TimeStep(0)}), {}, "a TimeStep for each of"),
        (
            broken(lambda self, t: dict.fromkeys(Shifts.behaviors, pj.TimeStep(jnp.zeros(1)))),
            {},
            "num_agents=2",
        ),
        (broken(lambda self, t: Shifts.report(self, t if t else 0)), {}, "Python control flow"),
        (broken(behaviors={"../up": pj.Behavior(Box(0, 1), Discrete(2))}), {}, "cannot be called"),
    ],
)
def test_mistakes_are_named(tmp_path, env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        small.train(tmp_path, settings, env)


@pytest.mark.parametrize("name", ["chase", "docking", "connect_four"])
def test_the_examples_pass_the_checker(name, capsys):
    assert main(["check", f"envs/{name}.yaml", "--steps=200"]) == 0
    assert "render" not in capsys.readouterr().out


def test_pettingzoo_trains_resumes_and_is_scored_as_its_own_loop_scores_it(tmp_path, capsys):
    env = {"id": "mpe2.simple_tag_v4:parallel_env", "num_envs": 2, "workers": 0, "max_episode_steps": None}
    network = {"adversary": {"network": {"memory": {"size": 4, "sequence_length": 4}}}}
    settings = {
        "total_steps": 256,
        "env": env,
        "eval": {"sample": False, "episodes": 2},
        "behaviors": network,
    }
    run = trained_twice(tmp_path, settings, stop=1)
    game, returns = simple_tag_v4.parallel_env(), []
    for seed in (0, 1):
        policies = {agent: pj.load_policy(run, behavior=agent[:-2]) for agent in game.possible_agents}
        obs, _ = game.reset(seed=seed)
        while game.agents:
            obs, rewards, *_ = game.step({agent: policies[agent](obs[agent]) for agent in game.agents})
            returns.append([rewards["agent_0"], np.mean([rewards[f"adversary_{i}"] for i in range(3)])])
    expected, row = np.sum(returns, 0) / 2, small.rows(run, "eval.jsonl")[-1]
    assert expected.any() and row["agent/episode_length"] == 25
    assert_allclose([row["agent/episode_return"], row["adversary/episode_return"]], expected, 1e-4)
    report = reported(capsys, "evaluate", run, "--episodes", 2, "--seed", 0)["behaviors"]
    assert_allclose([report[name]["episode_return"] for name in ("agent", "adversary")], expected, 1e-4)
    assert isinstance(policies["agent_0"].action_space, gym.spaces.Discrete)
