"""Takes vector envs through the whole trainer, where they get all that a single env gets."""

import os
import signal
import subprocess

import gymnasium
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax import check
from ppo_jax.config.schema import EvalConfig
from ppo_jax.training.programs.host.episodes import TrainingEpisodes
from tests import processes
from tests.envs import opening
from tests.envs.adapters import counting, vector_envs
from tests.training import small
from tests.training.features import reported
from tests.training.small import BATCH

ENVS = vector_envs.__file__


def train(run, env_settings, env=None, **settings):
    env_settings = {"id": None, "max_episode_steps": None} | env_settings
    return small.train(run, {"env": env_settings, "total_steps": BATCH} | settings, env=env)


def test_the_critic_learns_the_known_values_and_a_rerun_continues(tmp_path, capsys):
    settings = {
        "env": {
            "id": f"{counting.__file__}:vector",
            "kwargs": {"terminates": False},
            "max_episode_steps": None,
        },
        "ppo": {"gamma": 0.5, "epochs": 8},
        "total_steps": 40 * BATCH,
    }
    small.train(run := tmp_path / "run", settings, stop_at_step=5 * BATCH)
    small.train(run, settings)
    assert "starts new ones. All else is restored" in capsys.readouterr().out
    # v2 = 3 + v1 / 2 and v1 = 2 + v2 / 2, and v0 = 1 + v1 / 2.
    values = pj.load_policy(run).outputs(counting.SHOWN[:3], counting.MASKS[:3])["value"]
    np.testing.assert_allclose(values, [10 / 3, 14 / 3, 16 / 3], atol=0.1)
    assert [row["step"] for row in small.rows(run)] == [BATCH * n for n in range(1, 41)]
    for row in (*small.rows(run), *small.rows(run, "eval.jsonl"), reported(capsys, "evaluate", run)):
        assert (row["episode_return"], row["episode_length"], row["env/is_success"]) == (6, 3, 0)


@pytest.mark.parametrize("tells", ["info", "method", "obs"])
@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "Disabled", "VecEnv"])
def test_masks_are_found_by_every_convention(kind, tells):
    with opening.for_training(id=f"{ENVS}:doors", num_envs=3, kwargs={"kind": kind, "tells": tells}) as env:
        assert opening.random_play(env, 20).returns.tolist() == [1] * 20


def test_masks_of_envs_in_other_processes_reach_the_model(tmp_path):
    train(tmp_path, {"id": f"{ENVS}:doors", "num_envs": 2, "kwargs": {"kind": "Async", "tells": "method"}})
    assert {row["episode_return"] for row in small.rows(tmp_path)} == {1}
    assert pj.load_policy(tmp_path)(np.zeros(1, np.float32), [0, 0, 1, 0]) == 2


@pytest.mark.parametrize("kind", ["NextStep", "Async", "VecEnv"])
def test_a_normalizer_on_the_inner_envs_is_refused_as_on_a_single_env(tmp_path, kind, capsys):
    with pytest.raises(pj.UsageError, match="wrapped in NormalizeObservation"):
        train(tmp_path, {"id": f"{ENVS}:normalized", "num_envs": 2, "kwargs": {"kind": kind}})
    if kind != "Async":
        words = [f"{ENVS}:normalized", f"env.kwargs.kind={kind}", "env.num_envs=2", "--steps", "50"]
        assert check.main(words) == 1 and "wrapped in NormalizeObservation" in capsys.readouterr().out
        assert check.main([*words[:3], "env.kwargs.wrapper=NormalizeReward", *words[3:]]) == 1
        assert "wrapped in NormalizeReward" in capsys.readouterr().out


def vec_normalize():
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(counting.vec_env(8))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: counting.vector(3), {}, "env.num_envs is 8, and the env has 3"),
        (
            lambda: gymnasium.wrappers.vector.NormalizeReward(counting.vector(8)),
            {},
            "wrapped in NormalizeReward",
        ),
        (vec_normalize, {}, "wrapped in VecNormalize"),
        (counting.vector, {"params": {"x": 1}}, "cannot reach it"),
        (counting.vector, {"max_episode_steps": 5}, "ends its own episodes"),
        (
            None,
            {"id": "envpool:CartPole-v1", "kwargs": {"seed": 3}},
            r"env.kwargs.seed cannot be set.*Set seed\.",
        ),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        train(tmp_path, settings, env)


LUCKY = {"total_steps": 8 * BATCH, "eval": {"every_steps": BATCH, "episodes": 8, "stop_at_return": 0.9}}


@pytest.fixture(autouse=True)
def nothing_is_made_yet(monkeypatch):
    monkeypatch.setattr(vector_envs.Lucky, "made", 0)


def test_an_env_that_can_be_made_again_is_scored_on_a_copy(tmp_path):
    assert train(tmp_path, {}, vector_envs.Lucky, **LUCKY).step == 8 * BATCH
    assert small.rows(tmp_path)[0]["episode_return"] == 1  # only the lucky episodes have ended by then
    assert [row["episode_return"] for row in small.rows(tmp_path, "eval.jsonl")] == [0.25] * 8
    assert vector_envs.Lucky.made == 3  # to train, to tell its task, and for all evaluations


@pytest.mark.parametrize("way", ["instance", "exclusive", "fails", "same"])
def test_any_other_is_scored_by_episodes_that_are_chosen_by_their_beginning(tmp_path, way, capsys):
    shared = vector_envs.Lucky(8) if way in ("instance", "same") else None
    env = {
        "instance": shared,
        "exclusive": vector_envs.Lucky,
        "fails": vector_envs.only_once,
        "same": lambda: shared,
    }[way]
    assert train(tmp_path, {"exclusive": way == "exclusive"}, env, **LUCKY).step == 8 * BATCH
    scores = [row["episode_return"] for row in small.rows(tmp_path, "eval.jsonl")]
    assert scores[:3] == [None] * 3 and scores[-1] == 0.25 and max(scores[3:]) < 0.5
    assert vector_envs.Lucky.made == 1
    assert ("could not be made again" in capsys.readouterr().err) == (way in ("fails", "same"))


def test_an_episode_that_never_ends_holds_up_no_score_for_good(monkeypatch):
    monkeypatch.setattr("ppo_jax.envs.episode_rules.MAX_EPISODE_STEPS", 20)
    with opening.for_training(env=vector_envs.Lucky(4)) as env:
        episodes, counts = TrainingEpisodes(env, EvalConfig(episodes=10)), []
        for _ in range(30):
            episodes.begin(None)
            env.step()
            episodes.end()
            counts.append(len(episodes.scores("first")["agent"].returns))
    assert counts == [0] * 19 + [1] * 11


def test_the_first_episodes_to_begin_are_played_however_long_they_take():
    with opening.for_playing(4, id=f"{ENVS}:Lucky") as env:
        assert opening.random_play(env, 8).lengths.tolist() == [2, 100, 100, 100, 100, 100, 100, 2]


def test_an_exclusive_env_is_made_once_and_scored_by_its_training_episodes(tmp_path):
    counting.Robot.made = 0
    train(tmp_path, {"exclusive": True, "num_envs": 1}, counting.Robot)
    assert counting.Robot.made == 1
    assert small.rows(tmp_path, "eval.jsonl")[-1]["episode_return"] == 6


def test_a_users_own_vector_env_is_left_open(tmp_path):
    train(tmp_path, {}, vector := counting.vector(8, "SameStep"))
    assert not vector.closed and small.rows(tmp_path)[0]["env/is_success"] == 1


def test_a_vec_env_without_a_seed_trains(tmp_path):
    train(tmp_path, {"id": f"{ENVS}:supersuit_pairs"})
    assert (
        small.rows(tmp_path)[0]["episode_return"]
        == small.rows(tmp_path, "eval.jsonl")[0]["episode_return"]
        == 6
    )


@pytest.mark.parametrize(
    ("env_id", "wrapper", "score"), [("vector", "Doubled", 12), ("Counting", "Halved", 3)]
)
def test_a_wrapper_may_be_named_by_a_file_beside_the_config(tmp_path, monkeypatch, env_id, wrapper, score):
    (tmp_path / "wrappers.py").write_text(f"from tests.envs.adapters.vector_envs import {wrapper}")
    (tmp_path / "c.yaml").write_text(
        f"env: {{id: '{counting.__file__}:{env_id}', wrappers: [wrappers.py:{wrapper}]}}"
    )
    config = pj.load_config(tmp_path / "c.yaml")
    train(run := tmp_path / "run", config.env.model_dump(include={"id", "wrappers"}))
    assert small.rows(run)[0]["episode_return"] == score
    assert pj.load_policy(run).metadata["env_wrappers"] == f'["wrappers.py:{wrapper}"]'


def test_ctrl_c_reaches_the_workers_of_an_async_env_and_the_run_is_saved(tmp_path):
    env = {"id": f"{ENVS}:slow_workers", "num_envs": 2, "max_episode_steps": None}
    words = small.command(tmp_path / "run", env=env, **small.ENDLESS)
    pipes = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    trainer = processes.start([words[0], "-u", *words[1:]], start_new_session=True, **pipes)
    next(line for line in trainer.stdout if line.startswith("step"))
    os.killpg(trainer.pid, signal.SIGINT)
    output = trainer.stdout.read()
    assert trainer.wait() == 130 and "which is saved" in output and "Traceback" not in output


def test_check_plays_a_vector_env(capsys):
    assert check.main(["gymnasium-vector:CartPole-v1", "--steps", "2"]) == 0
    assert "No episode ended in 2 steps" in capsys.readouterr().out


def test_envpool_gives_whole_episodes():
    with opening.for_playing(16, id="envpool:CartPole-v1") as env:
        stats = opening.random_play(env, 50)
    assert (stats.returns == stats.lengths).all() and 15 < stats.returns.mean() < 30


def test_a_wrapper_for_one_env_is_refused_with_the_way_out():
    with pytest.raises(pj.UsageError, match=r"Halved wraps a single env.* Name a vector wrapper"):
        opening.for_playing(id="gymnasium-vector:CartPole-v1", wrappers=[f"{ENVS}:Halved"])
