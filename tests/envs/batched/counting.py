"""Envs whose every transition is known, in each form that a batched env can have."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Counting(gymnasium.Env):
    """It shows its step, one-hot, and pays 1, 2 and 3. It then ends by termination or by truncation."""

    observation_space, action_space = Box(0, 1, (4,)), Discrete(2)

    def __init__(self, terminates=True):
        self._terminates, self._t = terminates, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return np.eye(4, dtype=np.float32)[0], {}

    def step(self, action):
        self._t += 1
        is_over = self._t == 3
        # A truncated episode ends where it was one step in, which no reset shows.
        obs = np.eye(4, dtype=np.float32)[1 if is_over else self._t]
        info = {"is_success": self._terminates} if is_over else {}
        return obs, float(self._t), is_over and self._terminates, is_over and not self._terminates, info


def vector(num_envs, mode="NextStep"):
    """Its even envs terminate, and its odd ones are truncated."""
    makers = [lambda i=i: Counting(i % 2 == 0) for i in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def truncating(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Counting(False)] * num_envs)


class Robot(Counting):
    """It counts how often it is made."""

    made = 0

    def __init__(self):
        super().__init__()
        Robot.made += 1
