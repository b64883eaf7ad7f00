"""Draws random actions, each of which its mask allows."""

import copy

import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.spaces import Arrays, BehaviorSpec


class RandomActions:
    """Draws one behavior's actions, with all that are allowed equally likely."""

    def __init__(self, spec: BehaviorSpec, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._leaves = copy.deepcopy(spaces.leaves(spec.action_space, "action"))
        for index, leaf in enumerate(self._leaves.values()):
            leaf.seed(seed + index)

    def draw(self, count: int, masks: np.ndarray | None) -> Arrays:
        """Returns `count` actions. `masks` is bool `[count, choices]`."""
        rows = [None] * count if masks is None else masks
        actions = [spaces.random_action(self._leaves, mask, self._random) for mask in rows]
        return {name: np.stack([action[name] for action in actions]) for name in self._leaves}


class RandomPlay:
    """Steps an env with random actions for every behavior. It begins with a reset."""

    def __init__(self, env: HostEnv, seed: int) -> None:
        self._env, self._seed = env, seed
        self._actions: dict[str, RandomActions] = {}
        env.reset(seed)

    def step(self) -> None:
        self.choose()
        self._env.step()

    def choose(self) -> None:
        """Writes the actions of the next step."""
        for name, buffers in self._env.buffers.items():
            if name not in self._actions:
                self._actions[name] = RandomActions(buffers.layout.spec, self._seed)
            if len(slots := np.flatnonzero(buffers.decides)):
                masks = None if buffers.mask is None else buffers.mask[slots]
                for path, actions in self._actions[name].draw(len(slots), masks).items():
                    buffers.actions[path][slots] = actions
