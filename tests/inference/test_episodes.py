"""These tests show that an episode is the same whoever plays it: training's evaluation, or any command."""

import contextlib
import dataclasses
import json

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose
from PIL import Image

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.config.schema import EnvConfig, EvalConfig
from ppo_jax.envs import episode_rules
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.opener import ForPlaying, ForTraining, open_env
from ppo_jax.inference.actors import FunctionActor, Players
from ppo_jax.inference.env_config import env_settings
from ppo_jax.inference.episodes import EpisodeRunner, run_episodes
from ppo_jax.inference.players import model_players
from ppo_jax.inference.scores import default_seed, score
from ppo_jax.watch.panel import Panel
from tests.training import small
from tests.training.features import reported

EPISODES, SEED = 7, 5
OBSERVATIONS = Box(1, 2, (2,))  # without 0, so that what an absent agent is shown would change its memory
ACTIONS = Box(-9, 9, (1,))


class Drift(pj.Env):
    """Ends at random, and pays by the action, so its return shows any change in seed or memory."""

    observation_space, action_space = OBSERVATIONS, ACTIONS
    max_episode_steps, dt = 9, 0.1

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(1 + jax.random.uniform(key, (2,)))

    def step(self, key, t, action, params):
        obs = 1 + jax.random.uniform(key, (2,))
        return t + 1, pj.TimeStep(obs, obs[0] * action[0], obs[1] > 1.8, metrics={"height": obs[0]})

    def render(self, t, params):
        return np.full((2, 2, 3), 20 * t, np.uint8)


class HostDrift(gym.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 1 + self.np_random.random(2, np.float32), {}

    def step(self, action):
        obs = 1 + self.np_random.random(2, np.float32)
        return obs, float(obs[0] * action[0]), obs[1] > 1.8, False, {}


class Crowd(pj.MultiAgentEnv):
    """Has walkers that leave and come back at random, and a guide that stays."""

    behaviors = {"walker": pj.Behavior(OBSERVATIONS, ACTIONS, 3), "guide": pj.Behavior(OBSERVATIONS, ACTIONS)}
    max_episode_steps = 9

    def reset(self, key, params):
        return self.step(key, (), {"walker": jnp.zeros((3, 1)), "guide": jnp.zeros((1, 1))}, params)

    def step(self, key, state, action, params):
        obs = 1 + jax.random.uniform(key, (4, 2))
        walker = pj.TimeStep(obs[:3], action["walker"][:, 0], active=obs[:3, 1] < 1.7)
        return (), {"walker": walker, "guide": pj.TimeStep(obs[3:], action["guide"][:, 0] * obs[3, 0])}


class Sides(pj.MultiAgentEnv):
    """Pays its second agent 1, and its first the same at random, whatever they do."""

    behaviors = {"player": pj.Behavior(OBSERVATIONS, Discrete(2), 2)}
    max_episode_steps = 3

    def reset(self, key, params):
        return (), {"player": pj.TimeStep(jnp.ones((2, 2)))}

    def step(self, key, state, action, params):
        return (), {"player": pj.TimeStep(jnp.ones((2, 2)), jnp.array([jax.random.uniform(key), 1]))}


def train(run, env, **settings):
    settings |= {
        "total_steps": 2 * 64,
        "env": {"id": env, "num_envs": 4, "max_episode_steps": None, "workers": 0},
        "ppo": {"rollout_steps": 16},
        "network": {"memory": {"size": 4, "sequence_length": 4}},
        "eval": {"episodes": EPISODES, "seed": SEED, "sample": False},
    }
    small.train(run, settings)
    return run


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    return train(tmp_path_factory.mktemp("drift"), f"{__file__}:Drift")


def play(run, behavior=None, max_envs=1):
    policy = pj.load_policy(run, behavior=behavior)
    with contextlib.closing(open_env(env_settings(run, policy, None), ForPlaying(SEED, max_envs))) as env:
        played = run_episodes(env, model_players(env.info, run, policy, SEED), EPISODES, SEED)
    return {name: EpisodeStats.of(episodes, env.info.metrics) for name, episodes in played.items()}


def assert_scores_as_logged(results, run):
    logged = small.rows(run, "eval.jsonl")[-1]
    for name, stats in results.items():
        prefix = f"{name}/" * (len(results) > 1)
        assert stats.returns.std() > 0
        for key, value in stats.summary().items():
            assert value == pytest.approx(logged[prefix + key], rel=1e-4), key


@pytest.mark.parametrize("max_envs", [1, 3, EPISODES])
def test_a_recurrent_model_scores_as_in_the_compiled_evaluator_however_many_play_at_once(drift, max_envs):
    assert_scores_as_logged(play(drift, max_envs=max_envs), drift)


@pytest.mark.parametrize(
    ("env", "behavior", "settings"),
    [
        (f"{__file__}:Crowd", "walker", {}),
        (f"{__file__}:Sides", "player", {"self_play": {}}),
        (f"{__file__}:HostDrift", None, {}),
        ("tests/algo/test_acting_and_update_agree.py:HostRelay", "runner", {}),
    ],
    ids=["joining agents", "two sides", "gymnasium", "pettingzoo"],
)
def test_other_kinds_of_env_score_as_they_did_in_training(tmp_path, env, behavior, settings):
    train(tmp_path, env, **settings)
    assert_scores_as_logged(play(tmp_path, behavior, max_envs=3), tmp_path)


def test_every_command_plays_the_same_episodes(drift, tmp_path, capsys):
    expected = play(drift)["agent"]
    flags = ["--episodes", str(EPISODES), "--seed", str(SEED)]
    report = reported(capsys, "evaluate", drift, *flags, "--compare", "--video", tmp_path / "a.gif")
    means = [
        report["episode_return"],
        *(report["compare"][f"{who}_return"] for who in ("model", "checkpoint")),
    ]
    main(["diagnose", str(drift), *flags, "--json"])
    means.append(json.loads(capsys.readouterr().out)["returns"]["most_likely"])
    assert_allclose(means, expected.returns.mean(), 1e-4)
    assert Image.open(tmp_path / "a.gif").n_frames == 1 + expected.lengths[0]

    assert main(["record", str(drift), *flags, f"-o{tmp_path}/d.npz"]) == 0
    demos = np.load(tmp_path / "d.npz")
    rewards = np.split(demos["reward"], np.flatnonzero(demos["ended"])[:-1] + 1)
    assert_allclose([episode.sum() for episode in rewards], expected.returns, 1e-4)

    policy = pj.load_policy(drift)
    env = open_env(env_settings(drift, policy, None), ForPlaying(SEED))
    panel = Panel(env, 0, model_players(env.info, drift, policy, SEED), SEED)
    for _ in range(2):  # the second time shows that its memory was cleared
        panel.start(SEED, swap_sides=False)
        while not panel.ended:
            panel.step()
        assert panel.last_episode.episode_return == pytest.approx(expected.returns[0], rel=1e-4)


class Ladder(gym.Env):
    """Starts on rung `seed % 3`, climbs by the action, pays its rung, and terminates on rung 4."""

    observation_space, action_space = Box(0, 4, (1,)), Discrete(2)

    def __init__(self, declared=None):
        self.max_episode_steps = declared

    def reset(self, *, seed=None, options=None):
        self.rung = seed % 3
        return np.float32([self.rung]), {}

    def step(self, action):
        self.rung += int(action)
        return np.float32([self.rung]), float(self.rung), self.rung == 4, False, {}


def ladders(declared):
    return gym.vector.SyncVectorEnv([lambda: Ladder(declared)])


class Counter:
    """Stays on its rung for the two steps after its memory was cleared, and then climbs."""

    memory_size = 1

    def act(self, obs, mask, memory, sample):
        return {"action": 1 * (memory[:, 0] >= 2), "next_memory": memory + 1}


def returns_and_lengths(env, players, episodes, seed):
    played = run_episodes(env, players, episodes, seed)["agent"]
    return [x.episode_return for x in played], [x.length for x in played]


@pytest.mark.parametrize("copies", [None, 2, 3])
def test_seeds_memory_and_the_step_limit_on_the_host(copies, monkeypatch, capsys):
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 4)
    config = small.config(env={"id": f"{__file__}:Ladder", "max_episode_steps": 5, "workers": 0})
    env = open_env(config.env, ForTraining(config) if copies else ForPlaying())
    env.launch(copies or 1)
    players = Players({"agent": Counter()})
    # Seeds 1 to 5 start on the rungs 1, 2, 0, 1, 2. From 1 the rewards are 1, 1, 2, 3, 4.
    assert returns_and_lengths(env, players, 5, seed=1) == ([11, 11, 6, 11, 11], [5, 4, 5, 5, 4])
    assert not capsys.readouterr().err
    env.info = dataclasses.replace(env.info, max_episode_steps=None)  # so that the cut comes first
    assert returns_and_lengths(env, players, 5, seed=1) == ([7, 11, 3, 7, 11], [4, 4, 4, 4, 4])
    assert score(env, players, 5, 1, sample=False)["episodes_cut"] == 3  # the other two end at that step
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cut after 4 steps" in warning and "env.max_episode_steps" in warning


@pytest.mark.parametrize(("declared", "length"), [(6, 6), (2, 4), (None, 4), (np.inf, 4)])
@pytest.mark.parametrize(("name", "in_training"), [("Ladder", False), ("Ladder", True), ("ladders", True)])
def test_a_limit_that_only_an_attribute_declares(monkeypatch, capsys, name, in_training, declared, length):
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 4)
    config = pj.Config(env={"id": f"{__file__}:{name}", "kwargs": {"declared": declared}})
    env = open_env(config.env, ForTraining(config) if in_training else ForPlaying())
    env = env.copy(1) if in_training else env  # that which is evaluated
    players = Players({"agent": FunctionActor(env.info.specs["agent"], lambda obs, mask: 0)})
    assert returns_and_lengths(env, players, 1, seed=0)[1] == [length]
    assert ("was cut after" in capsys.readouterr().err) == (length == 4)


def test_the_default_seed_has_none_of_trainings_episodes():
    host_env, jax_env = (open_env(EnvConfig(id=f"{__file__}:{x}"), ForPlaying()) for x in ("Ladder", "Drift"))
    on_host, in_jax = host_env.info.seeds_overlap, jax_env.info.seeds_overlap
    assert default_seed(100, None, on_host) == 1_000_000
    for seed, expected in [
        (0, 1_000_000),
        (999_990, 1_000_000),
        (999_991, 1_000_001),
        (1_000_099, 1_000_109),
    ]:
        assert default_seed(100, EvalConfig(seed=seed, episodes=10), on_host) == expected
    assert [default_seed(100, EvalConfig(seed=seed), in_jax) for seed in (0, 1, 2)] == [1, 2, 1]


def test_a_video_of_sampled_actions_shows_the_first_scored_episode(drift, tmp_path, capsys, monkeypatch):
    first_episodes, step = [], EpisodeRunner.step

    def watched_step(runner, sample):
        ended = step(runner, sample)
        first_episodes.extend(episode.episode_return for episode in ended if episode.number == 0)
        return ended

    monkeypatch.setattr(EpisodeRunner, "step", watched_step)
    reported(capsys, "evaluate", drift, "--episodes", "3", "--sample", "--video", tmp_path / "a.gif")
    recorded, scored = first_episodes
    assert recorded == scored != 0


class Broken(Drift):
    def step(self, key, t, action, params):
        return t + 1, pj.TimeStep(jnp.ones(2), jnp.where(t == 7, jnp.nan, 0.0))


def test_a_jax_env_that_gives_nan_stops_the_play(drift, capsys):
    assert main(["evaluate", str(drift), "--env", f"{__file__}:Broken"]) != 0
    assert "gave a reward that is NaN" in capsys.readouterr().err


class EndlessDrift(Drift):
    max_episode_steps = None


def test_both_evaluators_cut_an_endless_jax_episode_at_the_same_step(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 3)
    results = play(train(tmp_path, f"{__file__}:EndlessDrift"), max_envs=3)
    assert results["agent"].lengths.max() == 3
    assert_scores_as_logged(results, tmp_path)
