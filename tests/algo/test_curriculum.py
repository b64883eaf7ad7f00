import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy import stats

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.envs.curriculum import LESSON, CurriculumWrapper
from ppo_jax.envs.params import resolve_params
from tests.known_envs import Echo
from tests.training import small
from tests.training.features import trained_twice

SIZE = {"size": {"uniform": [1, 2]}}
LESSONS = [
    {"params": {"level": 5.0, **SIZE}, "until": {"at_least": 100, "min_episodes": 16}},
    # The last episodes of the lesson before would pass this one, and its own never do.
    {"params": {"level": 1.0, **SIZE}, "until": {"at_least": 21, "min_episodes": 1}, "name": "hard"},
    {"params": {"level": 0.0}},
]


@pytest.mark.parametrize("name", ["Echo", "HostEcho"])
def test_lessons_hold_for_whole_episodes_advance_on_their_own_and_resume(tmp_path, name):
    env = {"id": f"tests/known_envs.py:{name}", "params": {"level": -1.0, "size": 0.0}, "workers": 0}
    settings = {"env": env | {"max_episode_steps": 20}, "curriculum": LESSONS, "total_steps": 8 * small.BATCH}
    run = trained_twice(tmp_path, settings | {"ppo": {"stagger": False}}, stop=2)
    # Each of 8 envs ends episodes at steps 20, 40, 60, ... and an iteration has 32.
    assert [row["lesson"] for row in small.rows(run)] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert [row["episode_return"] for row in small.rows(run)][:5] == [100, 100, 100, 20, 20]
    assert {row["episode_return"] for row in small.rows(run, "eval.jsonl")} == {-20}
    assert main(["plot", str(run), "-o", str(tmp_path / "a.svg")]) == 0
    assert ">hard<" in (tmp_path / "a.svg").read_text()


def test_a_staggered_first_episode_passes_no_lesson(tmp_path):
    lessons = [{"until": {"measure": "episode_length", "at_most": 19.9, "min_episodes": 1}}, {}]
    settings = {"env": {"max_episode_steps": 20}, "curriculum": lessons, "total_steps": 3 * small.BATCH}
    small.train(tmp_path, settings | {"eval": {"enabled": False}, "ppo": {"stagger": True}}, Echo())
    assert [(row["lesson"], row["episode_length"]) for row in small.rows(tmp_path)] == [(0, 20)] * 3


def test_progress_and_an_upper_bound_advance_a_lesson(tmp_path):
    lessons = [
        {"until": {"measure": "progress", "at_least": 0.25}},
        {"until": {"measure": "episode_length", "at_most": 20, "min_episodes": 8}},
        {},
    ]
    settings = {"env": {"max_episode_steps": 20}, "curriculum": lessons, "total_steps": 8 * small.BATCH}
    small.train(tmp_path, settings | {"eval": {"enabled": False}}, Echo())
    assert [row["lesson"] for row in small.rows(tmp_path)] == [0, 0, 1, 1, 2, 2, 2, 2]


class Lottery(pj.Env):
    """Whatever is done, an episode succeeds at once with probability `chance`, or fails after 100 steps."""

    observation_space, action_space, default_params = Discrete(1), Discrete(2), {"chance": 0.0}

    def reset(self, key, params):
        return (jax.random.bernoulli(key, params["chance"]), jnp.int32(0)), pj.TimeStep(obs=0)

    def step(self, key, state, action, params):
        wins, t = state
        return (wins, t + 1), pj.TimeStep(obs=0, reward=1.0 * wins, terminated=wins | (t == 99))


def test_short_successes_end_no_lesson_before_the_long_failures_have_counted(tmp_path):
    lessons = [{"params": {"chance": x}, "until": {"at_least": 0.85}} for x in (0.95, 0.75)]
    settings = {"env": {"num_envs": 512}, "curriculum": [*lessons, {}], "total_steps": 24 * 512 * 32}
    small.train(
        tmp_path, settings | {"eval": {"enabled": False}, "checkpoint": {"every_steps": None}}, Lottery()
    )
    rows = small.rows(tmp_path)
    assert rows[0]["episode_return"] == 1  # of those that have ended
    # The first count's failures end from step 100 on, so nearly all of them in the fourth iteration.
    assert [row["lesson"] for row in rows] == 4 * [0] + 20 * [1]
    assert [rows[i]["lesson_mean"] for i in (2, 3, -1)] == pytest.approx([None, 0.95, 0.75], abs=0.04)


def test_each_env_draws_from_each_sampler():
    samplers = {
        "level": {"choice": [1, 4]},
        "size": {"log-uniform": [0.01, 100]},
        "noise": {"normal": [3, 2]},
    }
    config = pj.Config(curriculum=[{"params": samplers | {"count": {"uniform": [2, 4]}}}])
    env = CurriculumWrapper(Echo(), config.curriculum, params := resolve_params(Echo(), {}))
    keys = jax.random.split(jax.random.key(0), 3000)
    level, size, noise, count = np.asarray(
        jax.vmap(lambda key: env.reset(key, params | {LESSON: 0})[1].obs)(keys)
    ).T
    assert set(level) == {1, 4} and set(count) == {2, 3, 4}
    assert stats.kstest(size, stats.loguniform(0.01, 100).cdf).pvalue > 0.001
    assert stats.kstest(noise, stats.norm(3, 2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(np.log(size), noise)[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("lessons", "message"),
    [
        ([{"params": {"levle": 1}}], "Did you mean level"),
        ([{"params": {"level": {"unifrom": [0, 1]}}}], "Did you mean uniform"),
        ([{"params": {"level": {"uniform": [2, 1]}}}], "reversed"),
        ([{"params": {"count": {"uniform": [0.5, 2]}}}], "whole numbers"),
        ([{}, {}], "needs one of at_least and at_most"),
        ([{"until": {"at_least": 1}}], "last lesson"),
        ([{"until": {"measure": "return", "at_least": 1}}, {}], "Did you mean episode_return"),
        ([{"untill": {}}], r"Did you mean curriculum\[0\].until"),
        ({"params": {}}, "with a dash"),
    ],
)
def test_mistakes_are_named(tmp_path, lessons, message):
    with pytest.raises(pj.UsageError, match=message):
        small.train(tmp_path, {"curriculum": lessons}, Echo())


def test_check_tries_a_configs_lessons_on_its_env(capsys):
    assert main(["check", "envs/docking.yaml", "curriculum=[{params: {distnce: 1}}]", "--steps=5"]) == 2
    assert "Did you mean distance?" in capsys.readouterr().err
