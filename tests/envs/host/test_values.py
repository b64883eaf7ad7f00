"""Nothing that a host env gives is cast to fit, and it never gets an action outside its space."""

import importlib.util
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from gymnasium.wrappers import FlattenObservation, NormalizeObservation
from pettingzoo import ParallelEnv

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.source import EnvSource
from ppo_jax.inference.env_config import without_normalizers
from tests import gymnasium_envs
from tests.envs import opening
from tests.training import small

BYTES, FLOATS = Box(0, 255, (2,), np.uint8), Box(-1, 1, (2,))


class Shows(gym.Env):
    """It starts well, and shows `obs` and `mask` from its step number `at` on."""

    def __init__(self, space=FLOATS, obs=None, mask=None, action_space=None, at=1):
        self.observation_space, self.action_space = space, action_space or Discrete(2)
        space.seed(0)
        self.first, self.obs, self.mask, self.at, self.actions = space.sample(), obs, mask, at, []

    def reset(self, *, seed=None, options=None):
        return self.first, {} if self.mask is None else {"action_mask": [1, 1]}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        obs = self.first if self.obs is None or len(self.actions) < self.at else self.obs
        return obs, 0.0, False, False, {"action_mask": self.mask}


def copies(make, num_envs=2):
    return opening.for_training(num_envs, make, workers=0)


BAD = [
    ({"space": BYTES, "obs": np.float32([0, 0.5])}, r"obs\[1\] = 0.5, .*uint8.*whole numbers"),
    ({"space": BYTES, "obs": np.array([300, 0])}, r"obs\[0\] = 300, outside"),
    ({"space": Discrete(3, start=1), "obs": 4}, r"obs = 4, outside its space, Discrete\(3, start=1\)"),
    ({"space": Discrete(3), "obs": 1.5}, "obs = 1.5"),
    ({"space": Dict(a=MultiDiscrete([2, 3])), "obs": {"a": [2, 2]}}, r"obs.a\[0\] = 2, outside"),
    ({"obs": np.float32([0, np.nan])}, r"obs\[1\] = nan"),
    ({"obs": np.array(["1", "0"])}, "not a number"),
    ({"obs": np.float32([0])}, r"shape \(1,\)"),
    ({"mask": [0.0, -np.inf]}, "mask with the value -inf"),
    ({"mask": [0, 0]}, "allows no action"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD)
def test_a_value_that_does_not_fit_is_named_before_training_and_in_it(arguments, message):
    with pytest.raises(pj.UsageError, match=message):
        copies(lambda: Shows(**arguments))
    with opening.for_training(env=lambda: Shows(**arguments), exclusive=True) as env:
        env.reset(0)
        with pytest.raises(pj.TrainingError, match=message):
            env.step()


@pytest.mark.parametrize(
    ("space", "obs"), [(BYTES, np.float64([3, 255])), (BYTES, [3, 255]), (FLOATS, [3, 255])]
)
def test_a_value_that_only_has_another_type_is_taken_as_it_is(space, obs):
    with copies(lambda: Shows(space, obs)) as env:
        env.reset(0)
        env.step()
        assert env.buffers["agent"].obs["obs"].tolist() == [[3, 255]] * 2


def test_nan_stops_the_step_that_would_pass_it_on():
    made = []

    def make():
        made.append(Shows(obs=np.float32([np.nan, 0]), action_space=Box(-1, 1, (1,)), at=20))
        return made[-1]

    with copies(make) as env:
        env.reset(0)
        env.buffers["agent"].actions["action"][1] = np.nan
        with pytest.raises(pj.TrainingError, match=r"(?s)not stepped.*action\[0\] = nan.*copy 1"):
            env.step()
        assert made[-1].actions == made[-2].actions == []
        env.buffers["agent"].actions["action"][:] = 0
        with pytest.raises(pj.TrainingError, match=r"gave obs\[0\] = nan"):
            for _ in range(20):
                env.step()


class Old(Shows):
    def reset(self):
        return self.first


class Pair(ParallelEnv):
    """It has no metadata, and gives `value` for bytes."""

    possible_agents = ["a_0", "a_1"]

    def __init__(self, value=1):
        self.obs = dict.fromkeys(self.possible_agents, np.full(2, value))

    def observation_space(self, agent):
        return BYTES

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.obs, {}

    def step(self, actions):
        return self.obs, {}, {}, {}, {}


class Counts(gymnasium_envs.Chain):
    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)[0] + self.resets / 100, {}


def whole_actions():
    return Shows(action_space=Box(-9, 9, (1,), np.int64))


def wide_actions():
    return Shows(action_space=Box(-100, 100, (1,)))


def with_text():
    return Shows(Dict(image=BYTES, mission=Text(9)))


def hidden_mask():
    return FlattenObservation(Shows(Dict(observation=FLOATS, action_mask=gym.spaces.MultiBinary(2))))


def hidden_in_workers(library):
    if library == "gymnasium":
        return gym.vector.AsyncVectorEnv([hidden_mask], context="fork")
    return pytest.importorskip("stable_baselines3.common.vec_env").SubprocVecEnv([hidden_mask], "fork")


def hidden_masks(inside):
    if inside:
        return gym.vector.SyncVectorEnv([hidden_mask] * 2)
    return gym.wrappers.vector.FlattenObservation(gym.vector.SyncVectorEnv([lambda: hidden_mask().env] * 2))


def normalized():
    return NormalizeObservation(Shows())


def with_scaled_rewards():
    return gym.wrappers.NormalizeReward(Shows())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("Old", 1, "old Gym's interface"),
        ("whole_actions", 1, "use MultiDiscrete"),
        ("with_text", 1, "env.wrappers"),
        ("normalized", 1, "Remove it"),
        ("with_scaled_rewards", 1, "wrapped in NormalizeReward"),
        ("Pair", 0, "no problems"),
        ("Pair env.kwargs.value=0.5", 1, "a_0's obs[0] = 0.5"),
        ("wide_actions", 0, "standard deviation of 100"),
        ("hidden_mask", 1, "FlattenObservation hides the action_mask"),
        ("hidden_masks env.kwargs.inside=true", 1, "FlattenObservation hides the action_mask"),
        ("hidden_masks env.kwargs.inside=false", 1, "FlattenObservation hides the action_mask"),
        ("hidden_in_workers env.kwargs.library=gymnasium", 1, "FlattenObservation hides the action_mask"),
        ("hidden_in_workers env.kwargs.library=sb3", 1, "FlattenObservation hides the action_mask"),
        ("Counts", 0, "keeps state from one episode to the next"),
    ],
)
def test_check_says_what_train_would(words, status, message, capsys):
    assert main(["check", *f"{__file__}:{words}".split(), "--steps", "5"]) == status
    assert capsys.readouterr().out.count(message) == 1


def test_an_unknown_librarys_id_is_told_which_prefixes_exist():
    with pytest.raises(pj.UsageError, match=r"json has no tic_tac_toe.*gymnax:.*ppo_jax\.Env"):
        registry.make_env(EnvConfig(id="json:tic_tac_toe"))


class Offset(gym.Env):
    """It pays for naming the sign of a number, which it shows plus 100, and past its bounds."""

    observation_space, action_space = Box(0, 100, (1,)), Discrete(2)

    def __init__(self, limit=0.0, norm=""):
        assert (limit, norm) == (np.inf, "inf")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal()
        return np.float32([self.x + 100]), {}

    def step(self, action):
        return np.float32([100]), float(action == (self.x > 0)), True, False, {}


def test_the_trainers_normalizers_take_over_and_infinity_is_stored(tmp_path, capsys):
    wrappers = [
        f"gymnasium.wrappers:{name}"
        for name in ("NormalizeObservation", "NormalizeReward", "FlattenObservation")
    ]
    env = {
        "id": f"{__file__}:Offset",
        "wrappers": wrappers,
        "kwargs": {"limit": np.inf, "norm": "inf"},
        "workers": 0,
    }
    small.train(tmp_path, {"env": env}, stop_at_step=small.BATCH)
    policy = pj.load_policy(small.train(tmp_path, {"env": env}).model)
    assert [policy(np.float32([x])) for x in (99, 101)] == [0, 1]
    said = capsys.readouterr()
    assert "Leaving gymnasium.wrappers:NormalizeObservation out" in said.out
    assert "apply them too: FlattenObservation" in said.out and said.err.count("outside its space") == 3
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert json.loads(policy.metadata["env_kwargs"]) == {"limit": "inf", "norm": "inf"}
    assert main(["evaluate", str(tmp_path), "--episodes", "2"]) == 0


def test_a_normalizer_stays_if_a_later_wrapper_may_need_its_scale():
    config = pj.Config(
        env={"wrappers": ["gymnasium.wrappers:NormalizeReward", "gymnasium.wrappers:ClipReward"]}
    )
    assert without_normalizers(config) == (config, [])


def test_a_replay_that_pays_otherwise_says_so(capsys):
    bonus = [0.0]

    def make():
        return gym.wrappers.TransformReward(gymnasium_envs.Chain(), lambda reward: reward + bonus[0])

    with copies(make) as env:
        env.reset(0)
        env.step()
        saved = env.state_dict()
    for bonus[0], warns in [(0.0, False), (1.0, True)]:
        with copies(make) as env:
            assert env.load_state_dict(saved, 0).all()
        assert ("another reward" in capsys.readouterr().err) == warns


class Port(gymnasium_envs.Chain):
    in_use = []

    def __init__(self):
        super().__init__()
        assert not self.in_use, "the port is busy"
        self.in_use.append(self)

    def close(self):
        self.in_use.clear()


def test_an_env_that_exists_only_once_is_found_out_before_training(tmp_path):
    with pytest.raises(pj.TrainingError, match=r"(?s)port is busy.*env.exclusive=true"):
        small.train(tmp_path, {"env": {"id": None, "num_envs": 1}}, lambda: Port())
    assert not small.rows(tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("ale_py"), reason="needs ale_py")
def test_an_atari_episode_follows_its_seed_alone_and_keeps_its_sticky_actions():
    config = pj.Config(env={"id": "ALE/Pong-v5"})
    used, new = (EnvSource().factory(config).make() for _ in range(2))

    def play(env, seed):
        return np.array([env.reset(seed=seed)[0], *(env.step(2 + t % 2)[0] for t in range(150))])

    other = play(used, 2)
    assert (play(used, 1) == play(new, 1)).all() and (play(new, 1) != other).any()
    quick, taken = new.env.env, []
    quick.env.step = taken.append
    for action in range(1, 4001):
        quick.step(action)
    assert np.mean(np.array(taken) != np.arange(1, 4001)) == pytest.approx(0.25, abs=0.03)
