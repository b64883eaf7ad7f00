"""Trains models with Stable-Baselines3 and rsl_rl, to be imported."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

Episode = Callable[[np.ndarray], np.ndarray]  # the most likely actions for an episode's observations


class PeerModel(NamedTuple):
    arguments: list[object]  # of import-model
    act: Episode


def stable_baselines3(
    folder: Path, seed: int, env_id: str, steps: int, recurrent: bool = False, **settings: Any
) -> PeerModel:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env(env_id, settings.pop("n_envs"), seed), gamma=settings["gamma"])
    algorithm, policy = (RecurrentPPO, "MlpLstmPolicy") if recurrent else (PPO, "MlpPolicy")
    model = algorithm(policy, env, LinearSchedule(1e-3, 0, 1), seed=seed, **settings).learn(steps)
    model.save(folder / "model.zip")
    env.save(str(folder / "normalizer.pkl"))

    def act(episode: np.ndarray) -> np.ndarray:
        actions, state = [], None
        for obs in episode:
            action, state = model.predict(env.normalize_obs(obs), state, deterministic=True)
            actions.append(action)
        return np.array(actions)

    return PeerModel([folder / "model.zip", "--env", env_id, "--normalizer", folder / "normalizer.pkl"], act)


class _RslEnv:
    """Gymnasium's copies of an env, as rsl_rl takes them."""

    device, cfg = "cpu", dict[str, object]()

    def __init__(self, env_id: str, num_envs: int, seed: int) -> None:
        options = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.envs: Any = gym.make_vec(env_id, num_envs, "sync", vector_kwargs=options)
        self.num_envs, self.num_actions = num_envs, gym.spaces.flatdim(self.envs.single_action_space)
        self.episode_length_buf, self._obs = torch.zeros(num_envs), self.envs.reset(seed=seed * num_envs)[0]

    def get_observations(self) -> Any:
        from tensordict import TensorDict

        return TensorDict({"policy": torch.as_tensor(self._obs)}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        self._obs, reward, terminated, truncated, _ = self.envs.step(actions.numpy())
        ends, extras = torch.as_tensor(terminated | truncated), {"time_outs": torch.as_tensor(truncated)}
        return self.get_observations(), torch.as_tensor(reward).float(), ends, extras


def rsl_rl(folder: Path, seed: int, env_id: str, iterations: int) -> PeerModel:
    from rsl_rl.runners import OnPolicyRunner

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, network = (
        _RslEnv(env_id, 128, seed),
        {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": True},
    )
    agent = {
        "num_steps_per_env": 24,
        "save_interval": iterations,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(env, agent)
        runner.learn(iterations)
    runner.save(str(folder / "model.pt"))
    policy, space = runner.get_inference_policy(), env.envs.single_action_space

    def act(episode: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return policy({"policy": torch.as_tensor(episode)}).numpy().clip(space.low, space.high)

    return PeerModel([folder / "model.pt", "--env", env_id, "env.num_envs=128"], act)
