"""Envs of torch tensors, in the styles of rsl_rl and Isaac Lab."""

import gc
import re
import weakref

import gymnasium as gym
import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import ppo_jax as pj
from tests.envs import opening
from tests.training import small
from tests.training.features import reported
from tests.training.small import BATCH


class Rsl:
    """It shows its step, one-hot, pays 1 - (action - 1/2)^2, and times out at step 3.

    It keeps its observations in one tensor, which each step overwrites.
    """

    num_actions, max_episode_length, device = 1, 3, "cpu"

    def __init__(self, num_envs, nan_at=None):
        self.num_envs, self.nan_at, self.steps = num_envs, nan_at, 0
        self.t, self.shown = torch.zeros(num_envs, dtype=torch.long), torch.zeros(num_envs, 3)

    def groups(self):
        self.shown.copy_(torch.eye(3)[self.t] * (np.nan if self.steps == self.nan_at else 1))
        return {"policy": self.shown, "critic": 2 * self.shown[:, :2]}

    def get_observations(self):
        return self.groups()

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.shape == (self.num_envs, 1)
        self.actions, self.steps, self.t = actions, self.steps + 1, (self.t + 1) % 3
        done = (self.t == 0).long()
        return self.groups(), 1 - (actions[:, 0] - 0.5) ** 2, done, {"time_outs": done.bool()}


class OldRsl(Rsl):
    """Before version 3, the critic's observations came in the extras."""

    def get_observations(self):
        return (groups := self.groups())["policy"], {"observations": groups}

    def step(self, actions):
        groups, reward, done, extras = super().step(actions)
        return groups["policy"], reward, done, extras | {"observations": groups}


class Isaac(gym.Env):
    """Isaac Lab's envs are no `VectorEnv`, and do not say when they reset."""

    is_vector_env = True
    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (3,)), critic=Box(-np.inf, np.inf, (2,)))
    single_action_space = Box(-np.inf, np.inf, (1,))
    observation_space, action_space = single_observation_space, single_action_space

    def __init__(self, num_envs, gives_final_obs=False):
        self.num_envs, self.inner, self.gives_final_obs = num_envs, Rsl(num_envs), gives_final_obs

    def reset(self, *, seed=None, options=None):
        self.inner.t[:] = 0
        return self.inner.groups(), {}

    def step(self, actions):
        obs, reward, done, _ = self.inner.step(actions)
        extras = (
            {"final_obs": {name: torch.zeros_like(x) + 7 for name, x in obs.items()}}
            if self.gives_final_obs
            else {}
        )
        return obs, reward, torch.zeros_like(done).bool(), done.bool(), extras


def train(run, name, **settings):
    env = {"id": f"{__file__}:{name}", "max_episode_steps": None, "kwargs": settings.pop("kwargs", {})}
    return small.train(run, {"env": env, **settings})


@pytest.mark.parametrize("name", ["Rsl", "Isaac"])
def test_it_learns_bootstraps_at_time_outs_and_keeps_the_critics_observations_from_the_model(
    tmp_path, name, capsys
):
    ppo = {"gamma": 0.5, "epochs": 8, "entropy_coef": 0}
    train(tmp_path, name, ppo=ppo, total_steps=40 * BATCH, network={"log_std_init": -1.5})
    policy = pj.load_policy(tmp_path)
    assert list(policy.inputs) == ["obs.policy"]
    np.testing.assert_allclose(policy({"policy": np.eye(3, dtype=np.float32)}), 0.5, atol=0.1)
    # With a reward near 1 for good, every value is near 2. An ending at the time-out would make the last 1.
    critic = pj.load_jax_policy(tmp_path)._policy
    weights = pj.load_jax_policy(tmp_path).params
    obs = {"obs.policy": np.eye(3, dtype=np.float32), "obs.critic": 2 * np.eye(3, 2, dtype=np.float32)}
    values = critic.infer(type(critic.init(jax.random.key(0)))(**weights), obs, None, np.zeros((3, 0))).value
    np.testing.assert_allclose(values / values[0], 1, atol=0.1)
    assert small.rows(tmp_path, "eval.jsonl")[-1]["episode_return"] > 2.7
    assert reported(capsys, "evaluate", tmp_path, "--episodes", 8)["episode_return"] > 2.95


@pytest.mark.parametrize("kind", [Rsl, OldRsl, Isaac])
def test_observations_and_actions_pass_without_a_copy(kind):
    with opening.for_training(env=(own := kind(2))) as env:
        inner, shared = getattr(own, "inner", own), env.share_arrays(jax.devices()[0])
        assert env.info.critic_only == ("critic",)
        shared.actions = {"action": jax.numpy.full((2, 1), 0.5)}
        env.step()
        assert shared.obs["obs.policy"].unsafe_buffer_pointer() == inner.shown.data_ptr()
        assert inner.actions.data_ptr() == shared.actions["action"].unsafe_buffer_pointer()
        assert shared.obs["obs.critic"].tolist() == [[0, 2]] * 2
        assert env.buffers["agent"].reward.tolist() == [1, 1]


def test_jax_holds_no_tensor_after_a_run(tmp_path, monkeypatch):
    """One that XLA freed as Python exits would abort the process."""
    lent, from_dlpack = [], jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda x: lent.append(weakref.ref(x)) or from_dlpack(x))
    gc.disable()  # which must not be needed
    try:
        train(tmp_path, "Isaac", total_steps=BATCH, kwargs={"gives_final_obs": True})
        assert lent and all(tensor() is None for tensor in lent)
    finally:
        gc.enable()


def test_a_gymnasium_env_with_batched_spaces_is_a_vector_env_also_in_a_wrapper():
    own = Isaac(2)
    own.is_vector_env, own.action_space = False, gym.vector.utils.batch_space(own.single_action_space, 2)
    with opening.for_training(env=gym.wrappers.OrderEnforcing(own)) as env:
        assert opening.step(env, 0.5).reward.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, reward, *rest: (obs, reward[:, None] - reward, *rest), r"rewards of shape \(2, 2\)"),
        (lambda *result: (*result, {}), r"must return \(obs, rewards, dones, extras\)"),
        (lambda obs, reward, *rest: (obs, reward / torch.tensor([1, 0]), *rest), "That was env 1 of"),
    ],
)
def test_a_wrong_step_is_named(spoil, message):
    own = Rsl(2)
    own.step = lambda actions: spoil(*Rsl.step(own, actions))
    with pytest.raises(pj.TrainingError, match=message), opening.for_training(env=own) as env:
        opening.step(env, 0.5)


@pytest.mark.parametrize(("gives_final_obs", "expected"), [(False, [0, 0, 1]), (True, [7, 7, 7])])
def test_a_time_out_has_the_envs_last_observation_or_else_the_one_before(gives_final_obs, expected):
    with opening.for_training(env=Isaac(2, gives_final_obs)) as env:
        buffers = [opening.step(env, 0.5) for _ in range(3)][-1]
        assert buffers.truncated.all() and buffers.final_obs["obs.policy"].tolist() == [expected] * 2


@pytest.mark.parametrize("gives_final_obs", [False, True])
def test_a_run_is_the_same_whether_the_tensors_are_shared_or_come_to_the_host(
    tmp_path, monkeypatch, gives_final_obs
):
    settings = {"total_steps": 2 * BATCH, "kwargs": {"gives_final_obs": gives_final_obs}}
    train(tmp_path / "shared", "Isaac", **settings)
    monkeypatch.setattr("ppo_jax.envs.adapters.torch.TorchAdapter.share_arrays", lambda *_: None)
    train(tmp_path / "copied", "Isaac", **settings)
    np.testing.assert_equal(small.state(tmp_path / "shared"), small.state(tmp_path / "copied"))


def test_nan_on_the_device_is_named_and_reaches_no_update(tmp_path, capsys):
    assert train(tmp_path, "Rsl", kwargs={"nan_at": 40}, total_steps=3 * BATCH).status == "finished"
    assert re.search(r"gave obs.(policy|critic)\[0\] = nan", capsys.readouterr().err)
    counts = [(row["env_faults"], row["undone_updates"]) for row in small.rows(tmp_path)]
    assert counts == [(0, 0), (8, 0), (8, 0)]
