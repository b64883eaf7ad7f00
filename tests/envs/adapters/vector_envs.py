"""Vector envs as users write them, and the single envs inside."""

import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space


class Doors(gym.Env):
    """One step. Only one of four doors is open, which only the mask tells. It pays 1, and a shut one -1."""

    action_space = Discrete(4)

    def __init__(self, tells="info"):
        self.tells, self.observation_space = tells, Box(0, 1, (1,))
        if tells == "method":
            self.action_masks = lambda: np.arange(4) == self.open
        if tells == "obs":
            self.observation_space = Dict(action_mask=Box(0, 1, (4,), np.int8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = self.np_random.integers(4)
        return self.show((np.arange(4) == self.open).astype(np.int8))

    def step(self, action):
        obs, info = self.show(np.ones(4, np.int8))
        return obs, 1.0 if action == self.open else -1.0, True, False, info

    def show(self, mask):
        obs = {"action_mask": mask} if self.tells == "obs" else np.zeros(1, np.float32)
        return obs, {"action_mask": mask} if self.tells == "info" else {}


def batch(kind, make, num_envs):
    if kind == "VecEnv":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([make] * num_envs)
    if kind == "Async":
        return gym.vector.AsyncVectorEnv([make] * num_envs)
    return gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=kind)


def doors(num_envs, kind, tells):
    return batch(kind, lambda: Doors(tells), num_envs)


def normalized(num_envs, kind, wrapper="NormalizeObservation"):
    return batch(kind, lambda: getattr(gym.wrappers, wrapper)(gym.make("CartPole-v1")), num_envs)


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


def slow_workers():
    return gym.vector.AsyncVectorEnv([lambda: Slow(gym.make("CartPole-v1"))] * 2)


class Lucky(gym.vector.VectorEnv):
    """Whatever is done, one episode in four wins 1 in two steps, and the others get 0 after 100."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Box(0, 1, (1,)), Discrete(2)
    made = 0

    def __init__(self, num_envs):
        Lucky.made += 1
        self.num_envs, self.observation_space = num_envs, batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.steps, self.episodes = np.zeros((2, self.num_envs), int)
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.steps += 1
        is_lucky = (np.arange(self.num_envs) + self.episodes) % 4 == 0
        won, late = is_lucky & (self.steps == 2), self.steps == 100
        self.steps[won | late] = -1
        self.episodes += won | late
        return np.zeros((self.num_envs, 1), np.float32), 1.0 * won, won, late, {}


def only_once(num_envs):
    if Lucky.made:
        raise RuntimeError("The licence is in use")
    return Lucky(num_envs)


class Doubled(gym.vector.VectorRewardWrapper):
    def rewards(self, reward):
        return 2 * reward


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


def supersuit_pairs():
    """Its `VecEnv` has no `seed` and no `has_attr` that work."""
    import supersuit

    from tests.envs.adapters.counting import ParallelCounting

    pair = ParallelCounting()
    pair.metadata, pair.render_mode = {"name": "pair"}, None
    return supersuit.concat_vec_envs_v1(
        supersuit.pettingzoo_env_to_vec_env_v1(pair), 4, base_class="stable_baselines3"
    )
