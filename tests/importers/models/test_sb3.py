"""A model that Stable-Baselines3 has saved acts here as it does there, or is refused with the reason."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule, constant_fn, get_schedule_fn
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ppo_jax as pj
from ppo_jax import import_model, spaces, train
from tests.importers.models.importing import Imported
from tests.policy.cases import random_mask, random_obs
from tests.training import small

VECTOR, TORQUE = Box(-3, 200, (3,)), Box(np.float32([-2, 0]), np.float32([2, 10]))
PIXELS, FRAMES = Box(0, 255, (44, 52, 3), np.uint8), Box(0, 255, (2, 44, 44), np.uint8)
STEPS, ROWS = 3, 5


class Noise(gym.Env):
    def __init__(self, obs, action):
        self.observation_space, self.action_space = obs, action

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 7 * np.random.rand(), False, False, {}


def saved(folder, obs=VECTOR, action=TORQUE, algorithm=PPO, policy="MlpPolicy", normalize=None, **kwargs):
    """Saves a model whose weights all matter, unlike initial ones."""
    env = DummyVecEnv([lambda: Noise(obs, action)] * 2)
    env = env if normalize is None else VecNormalize(env, **normalize)
    settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 1, "seed": 0} | kwargs.pop("settings", {})
    model = algorithm(policy, env, policy_kwargs={"ortho_init": False} | kwargs, **settings)
    if normalize is not None:
        model.learn(8)
        env.save(folder / "normalizer.pkl")
    with torch.no_grad():
        for x in model.policy.parameters():
            x += 0.3 * torch.randn_like(x) / max(x[0].numel(), 2) ** 0.5
    model.save(folder / "model.zip")
    return model


def their_outputs(model, obs_space, steps, mask):
    """Returns the outputs of Stable-Baselines3, under our names."""
    policy, normalizer, rows, states = model.policy, model.get_vec_normalize_env(), [], None
    for t in range(STEPS):
        obs = spaces.unflatten(obs_space, {name: x[t] for name, x in steps.items()}, "obs")
        obs = policy.obs_to_tensor(normalizer.normalize_obs(obs) if normalizer else obs)[0]
        with torch.no_grad():
            if isinstance(model, RecurrentPPO):
                starts, zeros = torch.zeros(ROWS), torch.zeros(1, ROWS, policy.lstm_output_dim)
                states = states or RNNStates((zeros, zeros), (zeros, zeros))
                distribution = policy.get_distribution(obs, states.pi, starts)[0]
                _, value, _, states = policy(obs, states, starts)
            else:
                distribution = policy.get_distribution(obs, *([] if mask is None else [mask]))
                value = policy.predict_values(obs)
        inner = getattr(distribution, "distributions", None) or distribution.distribution
        row = {"value": value[:, 0].numpy(), "action": distribution.mode().numpy()}
        if isinstance(inner, torch.distributions.Normal):
            action = policy.unscale_action(row["action"]) if policy.squash_output else row["action"]
            row |= {"action": action.clip(TORQUE.low, TORQUE.high), "action_std": inner.stddev.numpy()}
        elif isinstance(inner, torch.distributions.Bernoulli):
            row["action_probs"] = torch.stack([1 - inner.probs, inner.probs], 2).flatten(1).numpy()
        else:
            row["action_probs"] = np.hstack(
                [x.probs for x in (inner if isinstance(inner, list) else [inner])]
            )
        if normalizer and normalizer.norm_reward:
            row["value"] = normalizer.unnormalize_reward(row["value"])
        rows.append(row)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def compare(folder, model, obs, action, without=(), **flags):
    rng, masked = np.random.default_rng(0), isinstance(model, MaskablePPO)
    steps, mask = random_obs(obs, rng, STEPS, ROWS), random_mask(action, rng, ROWS) if masked else None
    normalizer = folder / "normalizer.pkl" if model.get_vec_normalize_env() else None
    imported = Imported(folder / "model.zip", obs, action, masked, normalizer=normalizer, **flags)
    ours = imported.outputs(steps, mask)
    for name, expected in their_outputs(model, obs, steps, mask).items():
        if name not in without:
            assert_allclose(ours[name], expected, atol=1e-5 * max(np.abs(expected).max(), 1), err_msg=name)
    return imported


MIXED = Dict(
    camera=PIXELS,
    grid=Box(-1, 1, (2, 3)),
    gear=Discrete(3),
    buttons=MultiBinary(2),
    dials=MultiDiscrete([2, 3]),
)
LSTM = {"algorithm": RecurrentPPO, "policy": "MlpLstmPolicy", "lstm_hidden_size": 6}
CASES = {
    "normalized": {"normalize": {"clip_obs": 1.5}, "net_arch": {"pi": [5], "vf": [7, 4]}},
    "cnn": {"obs": FRAMES, "action": Discrete(3), "policy": "CnnPolicy"},
    "dict": {
        "obs": MIXED,
        "action": MultiBinary(3),
        "policy": "MultiInputPolicy",
        "activation_fn": torch.nn.SiLU,
        "normalize": {"norm_obs_keys": ["grid"], "norm_reward": False},
    },
    "flat_image": {"obs": Box(0, 255, (5, 6, 3), np.uint8), "activation_fn": torch.nn.ReLU},
    "masks": {"algorithm": MaskablePPO, "action": MultiDiscrete([3, 4]), "activation_fn": torch.nn.ELU},
    "lstm": LSTM | {"normalize": {}},
    "shared_lstm": LSTM | {"shared_lstm": True, "enable_critic_lstm": False, "net_arch": []},
    "actors_lstm": LSTM | {"enable_critic_lstm": False, "obs": Discrete(4), "action": Discrete(2)},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_policy_and_the_value_are_those_of_stable_baselines3(tmp_path, case):
    imported = compare(tmp_path, saved(tmp_path, **case), case.get("obs", VECTOR), case.get("action", TORQUE))
    assert imported.config.network.shared == (case in (CASES["cnn"], CASES["shared_lstm"]))


def test_gsde_is_refused_unless_another_spread_is_given(tmp_path):
    model = saved(tmp_path, squash_output=True, settings={"use_sde": True})
    with pytest.raises(
        pj.UsageError, match=r"cannot be imported exactly: it explores with gSDE.*log_std_init"
    ):
        Imported(tmp_path / "model.zip", VECTOR, TORQUE)
    imported = compare(tmp_path, model, VECTOR, TORQUE, ["action_std"], overrides=["network.log_std_init=-2"])
    assert_array_equal(imported.weights.params["log_std"], [-2, -2])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_settings_come_along_and_a_schedule_in_python_is_named(tmp_path):
    settings = {
        "learning_rate": LinearSchedule(1e-3, 0, 1),
        "gamma": 0.9,
        "ent_coef": 0.02,
        "clip_range": get_schedule_fn(constant_fn(0.3)),
    }
    saved(tmp_path, normalize={"clip_obs": 5}, settings=settings | {"clip_range_vf": lambda left: left})
    flags = {"normalizer": tmp_path / "normalizer.pkl", "overrides": ["ppo.epochs=3"]}
    imported = Imported(tmp_path / "model.zip", VECTOR, TORQUE, **flags)
    config, ppo = imported.config, imported.config.ppo
    assert (ppo.learning_rate, ppo.learning_rate_schedule, ppo.gamma, ppo.entropy_coef) == (
        1e-3,
        "linear",
        0.9,
        0.02,
    )
    assert (ppo.clip, ppo.epochs, ppo.rollout_steps, ppo.minibatches, ppo.normalize_reward) == (
        0.3,
        3,
        4,
        2,
        True,
    )
    assert (config.env.num_envs, config.total_steps, config.network.obs_clip) == (2, 8, 5)
    assert ppo.warmup_iterations == 20
    assert imported.weights.obs_moments["obs"].count == pytest.approx(10, abs=0.01)
    assert [note.split()[0] for note in imported.notes] == [
        "clip_range_vf",
        "Its",
    ] and "falling" in imported.notes[1]


def test_stacked_frames_may_have_an_axis_of_their_own_if_they_begin_as_zeros(tmp_path):
    model, stacked = saved(tmp_path, Box(-1, 1, (6,))), Box(-1, 1, (2, 3))
    wrapper = "env.wrappers=[{gymnasium.wrappers:FrameStackObservation: {stack_size: 2, padding_type: %s}}]"
    with pytest.raises(pj.UsageError, match="padding_type: zero"):
        Imported(tmp_path / "model.zip", stacked, TORQUE, overrides=[wrapper % "reset"])
    obs = random_obs(stacked, np.random.default_rng(0), 1, ROWS)
    ours = Imported(tmp_path / "model.zip", stacked, TORQUE, overrides=[wrapper % "zero"]).outputs(obs)
    assert_allclose(
        ours["action"][0], model.predict(obs["obs"].reshape(ROWS, 6), deterministic=True)[0], atol=1e-5
    )


class Doubling(FlattenExtractor):
    def forward(self, obs):
        return 2 * obs


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"activation_fn": torch.nn.LeakyReLU}, "its activation is LeakyReLU"),
        ({"features_extractor_class": Doubling}, "features_extractor_class is torch code"),
        (LSTM | {"n_lstm_layers": 2}, "its memory has several layers"),
        ({"normalize": {}}, "trained under VecNormalize.*--normalizer"),
        ({"obs": Box(-1, 1, (6,))}, r"takes Box.*\(6,\).*FrameStackObservation"),
        ({"action": Box(-1, 1, (2,))}, r"actions are Box\(-1"),
    ],
)
def test_what_would_act_differently_is_refused(tmp_path, case, message):
    saved(tmp_path, **case)
    with pytest.raises(pj.UsageError, match=message):
        Imported(tmp_path / "model.zip", VECTOR, TORQUE)


def test_another_algorithm_an_env_without_masks_and_another_network_are_refused(tmp_path):
    DQN("MlpPolicy", Noise(VECTOR, Discrete(2)), buffer_size=1).save(tmp_path / "dqn.zip")
    with pytest.raises(pj.UsageError, match="DQNPolicy, which is not PPO's"):
        Imported(tmp_path / "dqn.zip", VECTOR, Discrete(2))
    A2C("MlpPolicy", Noise(VECTOR, Discrete(2))).save(tmp_path / "a2c.zip")
    with pytest.raises(pj.UsageError, match="another algorithm than PPO"):
        Imported(tmp_path / "a2c.zip", VECTOR, Discrete(2))
    saved(tmp_path, action=Discrete(2), algorithm=MaskablePPO)
    with pytest.raises(pj.UsageError, match="gives no action masks"):
        Imported(tmp_path / "model.zip", VECTOR, Discrete(2))
    with pytest.raises(pj.UsageError, match=r"network.hidden would change the policy.*--init-from"):
        Imported(tmp_path / "model.zip", VECTOR, Discrete(2), True, ["network.hidden=[99]"])


def test_the_command_makes_a_run_that_plays_and_trains_on(tmp_path, capsys, quick_checkpoints):
    env = gym.make("Pendulum-v1")
    model = saved(tmp_path, env.observation_space, env.action_space, normalize={}, net_arch=[8])
    run, normalizer = tmp_path / "runs/imported", str(tmp_path / "normalizer.pkl")
    words = [
        str(tmp_path / "model"),
        "--env",
        "Pendulum-v1",
        "-o",
        str(run),
        "ppo.warmup_iterations=2",
        "eval.enabled=false",
    ]
    assert import_model.main(words) == 2 and not run.parent.exists()
    assert import_model.main([*words, "--normalizer", normalizer, "export.history=0", "total_steps=1e5"]) == 0
    assert f"ppo-jax train --run-dir {run}" in capsys.readouterr().out

    obs, policy = (
        np.stack([env.reset(seed=seed)[0] for seed in range(20)]),
        pj.load_policy(run / "policy.onnx"),
    )
    expected = model.predict(model.get_vec_normalize_env().normalize_obs(obs), deterministic=True)[0]
    assert_allclose(policy(obs), expected, atol=1e-5)
    assert policy.step == 0 and min(json.loads(policy.metadata["statistics"])["std"]) > 0
    before = small.contents(run)
    assert import_model.main([*words, "--normalizer", normalizer]) == 2 and small.contents(run) == before

    assert train.main(["--init-from", str(run)]) == 2 and f"give {run}/config.yaml" in capsys.readouterr().err
    assert train.main(["--run-dir", str(run), "total_steps=64"]) == 0
    assert small.steps(run) == [0, 64]
    assert 0 < np.abs(pj.load_policy(run)(obs) - expected).max() < np.abs(expected).max()
