"""These tests take vector envs of each kind through their adapters, and through the whole trainer."""

import contextlib

import gymnasium
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax import check
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.vector import adapter_for
from ppo_jax.inference.batched import BatchedPlayer, open_batched_env, play_episodes
from tests.envs.batched import counting
from tests.training import small
from tests.training.features import reported
from tests.training.small import BATCH


def sb3_env():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env", reason="needs stable-baselines3")
    return vec_env.DummyVecEnv([counting.Counting, lambda: counting.Counting(False)])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled", "VecEnv"])
def test_no_false_transition_in_any_mode(mode):
    vector = sb3_env() if mode == "VecEnv" else counting.vector(2, mode)
    with contextlib.closing(adapter_for(vector)(vector, "Counting", EnvConfig(), 0)) as env:
        exchange, events = env.reset(), {0: [], 1: []}
        while len(events[1]) < 8:
            for endings in exchange.endings.values():
                for row, slot in enumerate(endings.slots):
                    shown = endings.obs["obs"][row].argmax() if endings.truncated[row] else None
                    events[slot].append(("ends", shown, endings.reward[row], endings.metrics[row]))
            for decisions in exchange.decisions.values():
                for slot, obs, reward in zip(
                    decisions.slots, decisions.obs["obs"], decisions.reward, strict=True
                ):
                    events[slot].append((obs.argmax(), reward if obs.argmax() else None))
            exchange = env.step(
                {x: {"action": np.zeros(len(d.slots), int)} for x, d in exchange.decisions.items()}
            )
    steps = [(0, None), (1, 1), (2, 2)]
    assert events[0][:8] == [*steps, ("ends", None, 3, {"is_success": 1})] * 2
    assert events[1][:8] == [*steps, ("ends", 1, 3, {"is_success": 0})] * 2


def test_the_critic_learns_the_known_values_and_a_rerun_continues(tmp_path, capsys):
    settings = {
        "env": {"id": "tests/envs/batched/counting.py:truncating", "max_episode_steps": None},
        "ppo": {"gamma": 0.5, "epochs": 8},
        "total_steps": 40 * BATCH,
    }
    small.train(run := tmp_path / "run", settings, stop_at_step=5 * BATCH)
    small.train(run, settings)
    assert "starts new ones. All else is restored" in capsys.readouterr().out
    # v2 = 3 + v1 / 2 and v1 = 2 + v2 / 2, and v0 = 1 + v1 / 2.
    values = pj.load_policy(run).outputs(np.eye(4, dtype=np.float32)[:3])["value"]
    np.testing.assert_allclose(values, [10 / 3, 14 / 3, 16 / 3], atol=0.1)
    assert [row["step"] for row in small.rows(run)] == [BATCH * n for n in range(1, 41)]
    for row in (*small.rows(run), *small.rows(run, "eval.jsonl"), reported(capsys, "evaluate", run)):
        assert (row["episode_return"], row["episode_length"], row["env/is_success"]) == (6, 3, 0)


def test_an_exclusive_env_is_made_once_and_scored_by_its_training_episodes(tmp_path):
    counting.Robot.made = 0
    env = {"id": None, "exclusive": True, "num_envs": 1, "max_episode_steps": None}
    small.train(tmp_path, {"env": env, "total_steps": BATCH}, env=counting.Robot)
    assert counting.Robot.made == 1
    assert small.rows(tmp_path, "eval.jsonl")[-1]["episode_return"] == 6


def test_a_users_own_vector_env_is_left_open(tmp_path):
    settings = {"env": {"id": None, "max_episode_steps": None}, "total_steps": BATCH}
    small.train(tmp_path, settings, env=(vector := counting.vector(8)))
    assert not vector.closed and small.rows(tmp_path)[0]["env/is_success"] == 0.5


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: counting.vector(3), {}, "env.num_envs is 8, and the env has 3"),
        (
            lambda: gymnasium.wrappers.vector.NormalizeReward(counting.vector(8)),
            {},
            "wrapped in NormalizeReward",
        ),
        (counting.vector, {"params": {"x": 1}}, "cannot reach it"),
        (counting.vector, {"max_episode_steps": 5}, "ends its own episodes"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        small.train(tmp_path, {"env": {"id": None, "max_episode_steps": None} | settings}, env=env)


def test_check_plays_a_batched_env(capsys):
    assert check.main(["gymnasium-vector:CartPole-v1", "--steps", "2"]) == 0
    assert "No episode ended in 2 exchanges" in capsys.readouterr().out


def test_atari_ends_at_a_lost_life_and_scores_whole_raw_games():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    with contextlib.closing(open_batched_env(EnvConfig(id="ale-vector:SpaceInvaders", num_envs=1), 0)) as env:
        turns = []
        stats = play_episodes(BatchedPlayer(env, {}, 0), "agent", 1, on_turn=turns.append).stats["agent"]
    endings = [x for turn in turns for x in turn.exchange.endings.values()]
    rewards = [x.reward[0] for turn in turns for part in turn.exchange[:2] for x in part.values()]
    assert [x.lost_life[0] for x in endings] == [True, True, False]
    assert env.clips_rewards and stats.returns[0] == sum(rewards) and min(filter(None, rewards)) >= 5


def test_envpool_gives_whole_episodes():
    pytest.importorskip("envpool", reason="needs the envpool extra")
    with contextlib.closing(open_batched_env(EnvConfig(id="envpool:CartPole-v1"), 0)) as env:
        stats = play_episodes(BatchedPlayer(env, {}, 0), "agent", 50).stats["agent"]
    assert (stats.returns == stats.lengths).all() and 15 < stats.returns.mean() < 30
