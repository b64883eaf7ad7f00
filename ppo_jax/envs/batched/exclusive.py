"""This module adapts a Gymnasium env of which only one copy can exist, such as a robot."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.vector import VectorAdapter, VectorStep
from ppo_jax.envs.host import masks, wrappers
from ppo_jax.envs.host.checks import checked_obs, checked_reset, checked_reward, checked_step
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.errors import UsageError


class ExclusiveAdapter(VectorAdapter):
    """An ExclusiveAdapter presents one Gymnasium env as a batch of one, which resets in the same step."""

    def __init__(self, env: gymnasium.Env, label: str, settings: EnvConfig, seed: int) -> None:
        if multi_agent_spec(env):
            raise UsageError(f"env.exclusive is for an env with one agent, and {label} has several.")
        wrappers.refuse_old_interface(env, label)
        self.max_episode_steps = wrappers.time_limit(env)
        super().__init__(env, label, settings, seed, num_envs=1)

    def set_lesson(self, lesson: int) -> None:
        if self._env.has_wrapper_attr("lesson"):
            self._env.set_wrapper_attr("lesson", lesson)

    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self._env.observation_space, self._env.action_space

    def _reset_envs(self, seed: int) -> tuple[Any, Any]:
        return self._as_batch(*checked_reset(self._env.reset(seed=seed)))

    def _step_envs(self, actions: Any) -> VectorStep:
        leaves = {name: x[0] for name, x in spaces.flatten(self._action_space, actions, "action").items()}
        result = self._env.step(spaces.unflatten(self._action_space, leaves, "action"))
        last, reward, terminated, truncated, info = checked_step(result)
        last = spaces.unflatten(self._observation_space, self._copied(last), "obs")
        if terminated or truncated:
            self._seed += 1
            obs, mask = self._reset_envs(self._seed % 2**30)
        else:
            obs, mask = self._as_batch(last, info)
        outcome = [checked_reward(reward)], [bool(terminated)], [bool(truncated)]
        return VectorStep(obs, mask, *outcome, lambda _: last, [(0, info)])

    def _copied(self, obs: Any) -> dict[str, np.ndarray]:
        return {name: leaf.copy() for name, leaf in checked_obs(self._observation_space, obs).items()}

    def _as_batch(self, obs: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        leaves = {name: leaf[None] for name, leaf in self._copied(obs).items()}
        mask = masks.action_mask(self._env, info) if self._branches else None
        return spaces.unflatten(self._observation_space, leaves, "obs"), None if mask is None else mask[None]
