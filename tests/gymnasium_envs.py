"""Small Gymnasium envs for the tests."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


def taxi():
    return gym.make(next(name for name in gym.registry if name.startswith("Taxi-")), max_episode_steps=30)


class Chain(gym.Env):
    """Rewards 1, 2, 3. Its last observation looks like its second, and unlike its first."""

    observation_space = Box(0, 3, (1,))
    action_space = Discrete(2)

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        assert self.t < 3, "stepped after its end"
        self.t += 1
        ended = self.t == 3
        obs = np.float32([1 if ended else self.t])
        return obs, float(self.t), ended and self.terminates, ended and not self.terminates, {}


class Faulty(Chain):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 100:
            faults = {
                "raises": lambda: {}["sprocket"],
                "hangs": lambda: time.sleep(600),
                "dies": lambda: os._exit(3),
            }
            faults[self.fault]()
        return super().step(action)


class Unseeded(Chain):
    def step(self, action):
        return np.random.default_rng().random(1, np.float32), 0.0, False, False, {}


class Trap(Chain):
    """Two places that look alike need opposite actions, so only a policy that samples gets out."""

    def step(self, action):
        self.t = max(self.t + (1 if (action == 1) != (self.t == 1) else -1), 0)
        return np.float32([0]), -1.0, self.t == 3, False, {}
