"""By every route an Atari game is scored raw and whole, whatever the learner is shown."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest

from ppo_jax import UsageError
from ppo_jax.envs.adapters.atari import rom_of
from ppo_jax.envs.host.episodes import EpisodeTracker
from ppo_jax.envs.host.random import RandomPlay
from tests.envs import opening
from tests.training import small

GAME = "SpaceInvaders"  # which has three lives, and pays multiples of 5
TINY = {"img_height": 12, "img_width": 12, "stack_num": 1, "num_threads": 1}


def made_by_the_user(num_envs):
    return gym.make_vec(f"ALE/{GAME}-v5", num_envs, episodic_life=True, **TINY)


def with_sb3_wrappers():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    return AtariWrapper(Monitor(gym.make(f"{GAME}NoFrameskip-v4")), screen_size=12)


def sb3_vec_env():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([with_sb3_wrappers])


def gymnasium_vector():
    def make():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make(f"ALE/{GAME}-v5", obs_type="ram"))
        return gym.wrappers.ClipReward(env, -1, 1)

    return gym.vector.SyncVectorEnv([make])


# The settings of each route, and the endings that the learner sees in a game.
ROUTES = {
    "ale-vector": ({"id": f"ale-vector:{GAME}", "kwargs": TINY}, 3),
    "gymnasium-vector": ({"id": f"gymnasium-vector:ALE/{GAME}-v5", "kwargs": TINY}, 1),
    "make_vec": ({"id": f"{__file__}:made_by_the_user"}, 3),
    "envpool": (
        {"id": f"envpool:{GAME}-v5", "kwargs": TINY | {"episodic_life": True, "reward_clip": True}},
        3,
    ),
    "single": (
        {
            "id": f"ALE/{GAME}-v5",
            "wrappers": [{"gymnasium.wrappers:ClipReward": {"min_reward": -1, "max_reward": 1}}],
        },
        1,
    ),
    "single-sb3": ({"id": f"{__file__}:with_sb3_wrappers"}, 3),
    "vec-env": ({"id": f"{__file__}:sb3_vec_env"}, 3),
    "inner-envs": ({"id": f"{__file__}:gymnasium_vector"}, 1),
}


def test_a_game_that_is_made_again_after_a_fault_is_still_scored_raw(monkeypatch):
    with opening.for_playing(**ROUTES["make_vec"][0]) as env:
        env.survive_faults(1.0)
        play, buffers = RandomPlay(env, 0), env.buffers["agent"]
        play.step()
        monkeypatch.setattr(env._env, "step", lambda actions: 1 / 0)
        play.step()
        assert buffers.faulted.all()
        while not buffers.reward[0]:
            play.step()
        assert buffers.reward[0] == 1 and buffers.score[0] >= 5


@pytest.mark.parametrize("route", ROUTES)
def test_the_learner_sees_clipped_lives_and_the_score_is_of_the_raw_game(route):
    settings, lives = ROUTES[route]
    with opening.for_playing(**settings) as env:
        play, tracker, rewards, endings, ended = RandomPlay(env, 0), EpisodeTracker(env), [], 0, []
        while not ended:
            tracker.begin()
            play.step()
            ended = tracker.end()["agent"]
            rewards.append(env.buffers["agent"].reward[0])
            endings += env.buffers["agent"].terminated[0]
    (game,) = ended
    assert set(rewards) == {0, 1} and endings == lives
    assert game.episode_return % 5 == 0 and game.episode_return >= 5 * sum(rewards)


def test_the_logs_and_the_evaluations_of_a_run_have_raw_whole_games(tmp_path):
    env = ROUTES["envpool"][0] | {"num_envs": 2, "max_episode_steps": None}
    settings = {"env": env, "ppo": {"rollout_steps": 1024}, "network": {"cnn": "none"}, "total_steps": 2048}
    small.train(tmp_path, settings | {"eval": {"episodes": 2}})
    for row in (*small.rows(tmp_path), *small.rows(tmp_path, "eval.jsonl")):
        assert row["episode_return"] * row["episodes"] % 5 == pytest.approx(0, abs=1e-3)
        assert row["episode_return"] >= 15 and row["episode_length"] > 250  # a life lasts about 150 steps


def test_a_users_own_env_is_left_as_it_was_and_one_without_its_arguments_gets_a_warning(capsys):
    emulator = (own := made_by_the_user(1)).ale
    with opening.for_training(env=own):
        assert own.ale is not emulator
    assert own.ale is emulator and not capsys.readouterr().err
    with opening.for_training(env=ale_py.AtariVectorEnv("pong", 1, **TINY)) as env:
        assert (
            np.all(env.buffers["agent"].decides) and "does not say how it was made" in capsys.readouterr().err
        )


def test_every_game_is_found_by_its_name_in_gymnasium():
    roms = ale_py.roms.get_all_rom_ids()
    games = {x.name: x.kwargs["game"] for x in gym.registry.values() if x.namespace == "ALE"}
    assert "UpNDown" in games and all(
        rom_of(name, roms) == rom == rom_of(rom, roms) for name, rom in games.items()
    )
    with pytest.raises(UsageError, match="Did you mean UpNDown"):
        rom_of("UpAndDown", roms)
