"""Host envs whose metrics are known. They import no jax, so that workers start quickly."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Tour(gym.Env):
    """Three steps. Only the episodes of odd seeds arrive, and only they say anything about it."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t, self.seed = 0, seed
        return np.zeros(1, np.float32), {"metrics": {"cost": 1000}}

    def step(self, action):
        self.t += 1
        info = {"level": self.t, "other": "text", "metrics": {"cost": 2, "peak": [-5, -2, -7][self.t - 1]}}
        if self.t == 3 and self.seed % 2:
            info |= {"is_success": np.True_, "arrival": np.float32([self.seed])}
        return np.zeros(1, np.float32), 0.0, self.t == 3, False, info


class Race(ParallelEnv):
    """Runner 0 finishes after one step, and runner 1 is still running at the time limit."""

    metadata = {"name": "race"}
    possible_agents = ["runner_0", "runner_1"]

    def observation_space(self, agent):
        return Tour.observation_space

    def action_space(self, agent):
        return Tour.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.agents = ["runner_1"]
        infos = {
            "runner_0": {"is_success": True, "level": 10},
            "runner_1": {"level": 2, "metrics": {"cost": 1}},
        }
        obs = dict.fromkeys(actions, np.zeros(1, np.float32))
        return obs, dict.fromkeys(actions, 0.0), {"runner_0": True}, {}, infos


class Drift(gym.Env):
    """Moves by its action until it leaves the unit interval. `turns` counts all steps in its process."""

    observation_space = Box(-2, 2, (1,))
    action_space = Box(-0.5, 0.5, (1,))
    turns = 0

    def __init__(self, tells_turn=False):
        self.tells_turn = tells_turn

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 1)
        return np.float32(self.place), {}

    def step(self, action):
        Drift.turns += 1
        self.place += action
        metrics = {"far": np.exp(9 * self.place[0])} | ({"turn": Drift.turns} if self.tells_turn else {})
        return np.float32(self.place), self.place[0], abs(self.place[0]) > 1, False, {"metrics": metrics}
