"""One env whose every transition is known, in each form that an env can have."""

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import ppo_jax as pj

SHOWN = np.eye(4, dtype=np.float32)
MASKS = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [0, 0, 0]], np.int8)  # by the step


class Counting(gymnasium.Env):
    """It shows its step, one-hot, and pays 1, 2 and 3. It then ends by termination or by truncation.

    Args:
        fault: What it gives at its second step: "obs" or "reward" for NaN, "mask" for no choice, or "raise".
        faulty_seed: If given, only the episode of this seed has the fault.
    """

    observation_space, action_space = Box(0, 1, (4,)), Discrete(3)

    def __init__(self, terminates=True, fault=None, faulty_seed=None):
        self._terminates, self._given_fault, self._faulty_seed, self._t = terminates, fault, faulty_seed, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t, self._fault = 0, self._given_fault if self._faulty_seed in (None, seed) else None
        return SHOWN[0], {"action_mask": MASKS[0]}

    def step(self, action):
        assert MASKS[self._t, action]
        self._t += 1
        is_over, fault = self._t == 3, self._fault if self._t == 2 else None
        if fault == "raise":
            raise RuntimeError("The solver has diverged.")
        # A truncated episode ends where it was one step in, which no reset shows.
        obs = SHOWN[1 if is_over else self._t] * np.float32(np.nan if fault == "obs" else 1)
        info = {"action_mask": MASKS[3 if fault == "mask" else self._t]}
        info |= {"is_success": self._terminates} if is_over else {}
        reward = np.nan if fault == "reward" else float(self._t)
        return obs, reward, is_over and self._terminates, is_over and not self._terminates, info


class JaxCounting(pj.Env):
    observation_space, action_space = Counting.observation_space, Counting.action_space

    def __init__(self, terminates=True, fault=None):
        self.terminates, self.fault = terminates, fault

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(SHOWN[0], action_mask=MASKS[0] > 0)

    def step(self, key, t, action, params):
        t, is_over = t + 1, t == 2

        def unless(fault, value, faulty):
            return jnp.where((self.fault == fault) & (t == 2), faulty, value)

        return t, pj.TimeStep(
            unless("obs", jnp.asarray(SHOWN)[jnp.where(is_over, 1, t)], np.nan),
            unless("reward", 1.0 * t, np.nan),
            is_over & self.terminates,
            is_over & (not self.terminates),
            unless("mask", jnp.asarray(MASKS > 0)[t], False),
            {"is_success": 1.0 * (is_over & self.terminates)},
        )


class ParallelCounting(ParallelEnv):
    metadata, possible_agents = {}, ["agent_0", "agent_1"]

    def __init__(self, **kwargs):
        self._envs = {agent: Counting(**kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return Counting.observation_space

    def action_space(self, agent):
        return Counting.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self._envs)
        return self._by_field({agent: env.reset(seed=seed) for agent, env in self._envs.items()})

    def step(self, actions):
        return self._by_field({agent: self._envs[agent].step(action) for agent, action in actions.items()})

    def _by_field(self, results):
        return tuple(dict(zip(results, field, strict=True)) for field in zip(*results.values(), strict=True))


def vector(num_envs, mode="NextStep", processes=False, **kwargs):
    kind = gymnasium.vector.AsyncVectorEnv if processes else gymnasium.vector.SyncVectorEnv
    return kind([lambda: Counting(**kwargs)] * num_envs, autoreset_mode=mode)


def vec_env(num_envs, **kwargs):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([lambda: Counting(**kwargs)] * num_envs)


def tensors(num_envs, **kwargs):
    """In the style of Isaac Lab, where the info is batched and holds tensors too."""
    import torch

    class Tensors(gymnasium.vector.VectorWrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            return torch.tensor(obs), {"action_mask": torch.tensor(info["action_mask"])}

        def step(self, actions):
            *results, info = self.env.step(actions.numpy())
            read = {"action_mask": info["action_mask"]}
            if "final_obs" in info:
                read |= {
                    "final_obs": np.stack(info["final_obs"]),
                    "is_success": info["final_info"]["is_success"],
                }
            return *map(torch.tensor, results), {key: torch.tensor(x) for key, x in read.items()}

    return Tensors(vector(num_envs, "SameStep", **kwargs))


class Robot(Counting):
    """It counts how often it is made."""

    made = 0

    def __init__(self):
        super().__init__()
        Robot.made += 1
