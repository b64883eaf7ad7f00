"""An env with faults where a test wants them. It imports little, so that a worker starts quickly."""

import os
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Walker(gymnasium.Env):
    """It shows its seed and the sum of its actions, for 5 steps. `faults` has what to do, by "seed/step".

    Step 0 is the reset.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(3)

    def __init__(self, faults=(), wanders=False):
        self._faults, self._wanders = dict(faults), wanders

    def reset(self, *, seed=None, options=None):
        self._seed, self._t, self._sum = seed, 0, os.getpid() * self._wanders
        return self._observe(), {}

    def step(self, action):
        self._t, self._sum = self._t + 1, self._sum + int(action)
        return self._observe(), 1.0, False, self._t == 5, {}

    def _observe(self):
        fault = self._faults.get(f"{self._seed}/{self._t}") or self._faults.get(f"*/{self._t}")
        if fault == "die":
            os._exit(139)
        if fault == "hang":
            time.sleep(60)
        if fault == "raise":
            raise RuntimeError("The solver has diverged.")
        return np.float32([self._seed or 0, np.nan if fault == "nan" else self._sum])


class Flaky(Walker):
    """Two seeds of 41 have a fault."""

    def reset(self, *, seed=None, options=None):
        self._faults = {f"{seed}/3": {11: "nan", 30: "raise"}.get((seed or 0) % 41)}
        return super().reset(seed=seed)
