"""Vector envs whose episodes are known: env i walks for i + 2 steps, whatever it does."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import TransformObservation


class Walk(gymnasium.Env):
    """Shows its step and its length, and pays its length at each step. Its picture is 40 times the step."""

    observation_space, action_space = Box(0, 99, (2,)), Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length, ends=True, render_mode=None):
        self._length, self._ends, self.render_mode = length, ends, render_mode

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return np.float32([0, self._length]), {}

    def step(self, action):
        self._t += 1
        has_ended = self._ends and self._t == self._length
        return np.float32([self._t, self._length]), float(self._length), has_ended, False, {}

    def render(self):
        return np.full((2, 3, 3), 40 * self._t, np.uint8)


def walks(num_envs, mode="NextStep", endless=None, render_mode=None):
    makers = [lambda i=i: Walk(i + 2, i != endless, render_mode) for i in range(num_envs)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def three_walks(mode="NextStep", endless=None, render_mode=None):
    return walks(3, mode, endless, render_mode)


def undrawn_walks(num_envs):
    return walks(num_envs)


def alternate(obs):
    return int(obs[0]) % 2


def seek(obs):
    """Plays the stand-in game as well as can be."""
    cues, (distance, _) = obs
    return {"continuous": [np.sign(distance)], "discrete": [cues[0].argmax()]}


def in_degrees(cartpoles):
    return TransformObservation(cartpoles, lambda obs: obs * np.float32([1, 1, 180 / np.pi, 1]))
