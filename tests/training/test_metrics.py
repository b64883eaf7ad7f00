"""Metrics in training: in the logs, as the score, in a curriculum and from callbacks."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.algo import metrics
from ppo_jax.algo.evaluate import AgentMetrics, EpisodeStats
from ppo_jax.algo.trajectory import Trajectory
from ppo_jax.config.schema import EnvConfig, EvalConfig
from ppo_jax.config.values import merged
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.host.metrics import EpisodeMetrics
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.envs.opener import ForPlaying, ForTraining, open_env
from ppo_jax.envs.source import EnvSource
from ppo_jax.inference.actors import Players
from ppo_jax.inference.episodes import run_episodes
from ppo_jax.loggers.curves import read_curves
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.scoring import EarlyStopping, Objective
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.sweeps import ranking
from ppo_jax.training import rows
from ppo_jax.training.callback_list import CallbackList
from ppo_jax.training.env_settings import checked_config
from ppo_jax.training.limits import Stop
from ppo_jax.training.programs.host.metrics import HostEnvMetrics
from ppo_jax.utils.collectives import SINGLE_DEVICE
from tests.training import in_memory, small


class Cue(gym.Env):
    """Pays for repeating a cue, which only `options["shown"]` reveals. It succeeds if the tenth is right."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.shown = 0, options["shown"]
        return self.draw(), {}

    def draw(self):
        self.cue = self.np_random.integers(2)
        return np.float32([(2 * self.cue - 1) * self.shown])

    def step(self, action):
        self.t, is_right = self.t + 1, action == self.cue
        info = {"t": self.t, "metrics": {} if is_right else {"mistakes": 1}}
        info |= {"is_success": is_right} if self.t == 10 else {}
        return self.draw(), float(is_right), self.t == 10, False, info


class Doubles(pj.Callback):
    def add_metrics(self, row):
        return {"twice": 2 * row["iteration"]}

    def add_evaluation_metrics(self, row):
        return {"twice": np.float32(2 * row["env/mistakes"])}


CUE = {
    "total_steps": 16 * small.BATCH,
    "env": {"id": f"{__file__}:Cue", "workers": 0, "params": {"shown": 1}, "metrics": {"t": "mean"}},
    "ppo": {"gamma": 0.5},
    "curriculum": [
        {
            "params": {"shown": shown},
            "until": {"measure": "env/is_success", "at_least": 0.8, "min_episodes": 50},
        }
        for shown in (1, 0)
    ]
    + [{}],
    "eval": {"metric": "env/mistakes", "minimize": True, "every_steps": 2 * small.BATCH},
    "logging": {"every_iterations": 2},
}


@pytest.fixture(scope="module")
def cue_run(tmp_path_factory):
    return small.train(tmp_path_factory.mktemp("cue") / "run", CUE, callbacks=[Doubles()]).run_dir


def test_a_curriculum_of_a_gymnasium_env_advances_on_its_success_rate(cue_run):
    logged = small.rows(cue_run)
    first = [row["env/is_success"] for row in logged if row["lesson"] == 0]
    assert first[0] < 0.7 and max(first) > 0.75
    # Without the cue, half of the episodes succeed, so that lesson never ends.
    assert [row["lesson"] for row in logged[-2:]] == [1, 1] and logged[-1]["env/is_success"] < 0.7


def test_metrics_reach_the_logs_tensorboard_plots_and_evaluate(cue_run, capsys):
    assert main(["evaluate", str(cue_run), "--episodes", "3", "--sample", "--json"]) == 0
    evaluated = json.loads(capsys.readouterr().out)
    logged, evaluations = small.rows(cue_run), small.rows(cue_run, "eval.jsonl")
    for row in [*logged, *evaluations, evaluated]:
        assert row["env/t"] == 5.5 and 0 <= row["env/is_success"] <= 1
        assert row.get("env/mistakes", 0) == pytest.approx(10 - row["episode_return"], abs=1e-5)
    assert [row["callback/twice"] for row in logged] == list(range(4, 36, 4))
    assert all(row["callback/twice"] == 2 * row["env/mistakes"] for row in evaluations)
    (events,) = (cue_run / "tensorboard").iterdir()
    assert b"eval/env/is_success" in events.read_bytes() and b"\x0ecallback/twice" in events.read_bytes()
    (group,) = read_curves([cue_run], "env/t", by_time=False)
    assert group.curves[0].training[:, 1].tolist() == [5.5] * 8


def test_the_lowest_metric_is_the_best_checkpoint(cue_run, capsys):
    mistakes = [
        row["confirmed_score"] for row in small.rows(cue_run, "eval.jsonl") if "confirmed_score" in row
    ]
    assert RunDirectory.open(cue_run).checkpoint("best").score == min(mistakes) < max(mistakes)
    assert main(["status", str(cue_run)]) == 0 and "env/mistakes, lower is better" in capsys.readouterr().out


def test_a_run_resumes_within_episodes_and_between_rows(cue_run, tmp_path):
    small.train(tmp_path / "run", CUE, callbacks=[Doubles()], stop_at_step=3 * small.BATCH)
    # Its state on the device has the shape of a run that was stored without metrics.
    assert small.state(tmp_path / "run")["episodes.agent.running"].shape == (2, 8)
    small.train(tmp_path / "run", CUE, callbacks=[Doubles()])
    small.assert_same(tmp_path / "run", cue_run)


def test_hosts_pool_their_episodes_and_an_absent_name_ends_no_lesson(capsys):
    lessons = [{"until": {"measure": f"env/{name}", "at_most": 0}} for name in ("cost", "costs", "time")]
    env = {"num_envs": 2, "metrics": {"time": "last"}}
    config = pj.Config(env=env, ppo={"rollout_steps": 2}, curriculum=[*lessons, {}])
    other_host = {"agent": {"episodes": 2, "metrics": {"cost": [9.0, 2], "is_success": [1.0, 2]}}}
    group = Roster(BehaviorSpec(Cue.observation_space, Cue.action_space), 1)
    info = EnvInfo("cue", {"agent": group}, metrics={"time": "last"})
    tracked = HostEnvMetrics(config, info, 1, lambda message: [message, other_host])
    ended = [EpisodeMetrics(0, "agent", 0, {"cost": 3.0, "time": 7.0})]
    tracked.add_step(1, SimpleNamespace(episode_metrics=ended, statistics=()))
    tracked.end_rollout({"agent": 2})
    tracked.gather()
    means = tracked.end_iteration(is_logged=True)
    assert means == {"agent/env/cost": [3.0], "agent/env/is_success": [0.25], "agent/env/time": [7.0]}
    expected = {"cost": [[0], [3]], "costs": [[np.nan], [np.nan]], "time": [[np.nan], [7]]}
    np.testing.assert_equal(tracked.measures["agent"], expected)
    assert "the metric costs so far. Did you mean cost?" in capsys.readouterr().err
    played = tracked.completed({"agent": EpisodeStats(np.ones(2), np.ones(2), {})})
    np.testing.assert_equal(played["agent"].metrics, {"cost": [0, 0], "is_success": [0, 0]})


class Wave(pj.Env):
    """Gives -5, -2 and -8 under four names, in three steps."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    max_episode_steps = 3

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(jnp.zeros(1))

    def step(self, key, t, action, params):
        value = jnp.array([-5.0, -2.0, -8.0])[t]
        return t + 1, pj.TimeStep(jnp.zeros(1), metrics=dict.fromkeys(["total", *WAVE, "is_success"], value))


WAVE = {"average": "mean", "peak": "max"}


def test_a_jax_env_has_the_same_reductions_in_training_and_both_evaluators():
    config = small.config(env={"metrics": WAVE, "max_episode_steps": None}, ppo={"rollout_steps": 4})
    setup = in_memory.build(config, Wave())
    program = in_memory.started(setup)
    logged = rows.HostMetrics(setup.ppo.metric_columns(), program.advance(2)[0], 2).row(1)  # spans both
    env = open_env(EnvConfig(id=f"{__file__}:Wave", metrics=WAVE), ForPlaying(num_envs=2))
    played = {"agent": EpisodeStats.of(run_episodes(env, Players({}), 3, 0)["agent"], env.info.metrics)}
    expected = {"env/total": -15, "env/average": -5, "env/peak": -2, "env/is_success": -15}
    for row in (
        logged,
        rows.evaluation_row(program.evaluate("first", frozenset())[0]),
        rows.evaluation_row(played),
    ):
        assert {key: row[key] for key in expected} == expected


def test_an_absent_agent_adds_nothing_to_a_reduction():
    """Agent 0 acts in the first two of three steps, agent 1 in the last, and agent 2 in none."""
    reductions = {"a": "last", "b": "max", "c": "mean"}
    acted = np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0]], bool)
    values = np.where(acted, np.float32([[-1], [-3], [-7]]), 99)
    ended = acted & [[False], [True], [True]]
    expected = {"a": [-5], "b": [-4], "c": [-4.5]}
    by_name = dict.fromkeys(reductions, values)
    trajectory = Trajectory(
        Observation({}, None, acted), *[None] * 3, 0 * values, ended, ended, by_name, None
    )
    empty = metrics.empty_episode_state(3, reductions)
    state, _ = metrics.update_episode_stats(empty, trajectory, 0.9, SINGLE_DEVICE, reductions=reductions)
    assert (state.ended[3:, None] / state.ended[0]).tolist() == list(expected.values())
    agents = AgentMetrics.empty(reductions, np.zeros(3))
    for step in range(3):
        transition = Transition(*[None] * 3, dict.fromkeys(reductions, values[step]), {}, None, acted[step])
        agents = agents.after(transition, np.ones(1, bool), reductions)
    assert {name: x.tolist() for name, x in agents.by_env(1, None, reductions).items()} == expected


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Wave(), {"env": {"metrics": ["peek"]}}, "env.metrics has peek.* Did you mean peak"),
        (Wave(), {"eval": {"metric": "env/peek"}}, "eval.metric=env/peek .* Did you mean env/peak"),
        (None, merged(CUE, {"eval": {"metric": "is_success"}}), "Did you mean env/is_success"),
        (
            None,
            CUE | {"curriculum": [{"until": {"measure": "is_success", "at_least": 1}}, {}]},
            "env/is_succ",
        ),
    ],
)
def test_a_wrong_name_is_refused(env, settings, message):
    config = small.config(**settings)
    with pytest.raises(pj.UsageError, match=message):
        checked_config(open_env(config.env, ForTraining(config, EnvSource(env))).info, config)


def test_minimizing_turns_the_stopping_rules_and_the_ranking_of_trials():
    settings = EvalConfig(metric="env/cost", minimize=True, stop_at_return=1, patience=2, min_delta=0.5)
    standing, reasons = EarlyStopping(), []
    for score in (5, 4.75, 4, 6, 3.75, 1):
        standing = standing.after(score, settings)
        reasons.append(standing.stop_reason(settings))
    assert reasons[:4] == [None] * 4 and "env/cost has not improved" in reasons[4]
    assert "env/cost of 1 reached" in reasons[5]
    results = [[pj.Result("finished", 1, Path("run"), None, -9.0, score)] for score in (3.0, None, 2.0)]
    assert [x["iqm"] for x in ranking.rank([{}] * 3, results, Objective.of(settings))] == [2, 3, None]


def test_scores_of_another_objective_no_longer_count(halfway):
    cost, stored = (
        EvalConfig(metric="env/cost", minimize=True),
        RunDirectory.open(halfway).checkpoint().record,
    )

    def record(step, score, settings):
        keys = {"step": step, "score": score, "standing": EarlyStopping(last=score)}
        return stored.model_copy(update=keys | {"settings": {"eval": settings.model_dump()}})

    records = [record(0, -9, EvalConfig()), record(1, 1, cost), record(2, 2, cost)]
    assert [x.step for x in index.ranked(Checkpoint(Path(), record) for record in records)] == [1, 2]
    assert [record.standing_under(cost).last for record in records] == [None, 1, 2]


def test_the_score_of_several_behaviors_is_the_mean_of_those_that_have_the_metric():
    config = pj.Config(eval={"metric": "env/cost"}, behaviors={"c": {"frozen": True}})
    keys = rows.score_keys(config, ["a", "b", "c", "d"])
    assert rows.score({"a/env/cost": 1, "b/env/cost": 4, "c/env/cost": 99}, keys) == 2.5
    assert rows.score({"a/episode_return": 1}, keys) is None


@pytest.mark.parametrize(
    ("added", "cause"), [({"x": "1"}, "gave '1' for x"), (3, "returned 3"), ({1: 1}, "1")]
)
def test_a_callback_that_adds_no_numbers_fails_the_run(added, cause):
    class Bad(pj.Callback):
        def add_metrics(self, row):
            return added

    callbacks = CallbackList([Bad()], stop := Stop())
    assert callbacks.extend("add_metrics", {"step": 1}) == {"step": 1}
    with pytest.raises(pj.UsageError, match=f"^Bad.add_metrics.*{cause}"):
        callbacks.check()
    assert stop.status == "failed"
