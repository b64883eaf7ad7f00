"""This module collects the steps of episodes into the arrays of a demonstrations file."""

import numpy as np

from ppo_jax import spaces
from ppo_jax.demos import files
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import Step


class DemoRecorder:
    """A DemoRecorder records one behavior in a batch of one env, without any agents that an opponent plays.

    Each agent gives an episode of its own, from when it joins until it leaves. `len` counts finished ones.
    """

    def __init__(self, env: EpisodeEnv, behavior: str) -> None:
        spec, self._behavior = env.splitter.specs[behavior], behavior
        leaves = spaces.leaves(spec.observation_space, "obs") | spaces.leaves(spec.action_space, "action")
        self._dtypes = {name: spaces.dtype_of(leaf) for name, leaf in leaves.items()}
        self._running: dict[int, list[files.Arrays]] = {}  # the steps so far, by agent
        self._episodes: list[files.Arrays] = []

    def __len__(self) -> int:
        return len(self._episodes)

    def add(self, step: Step) -> None:
        (obs, mask, active), transition = step.observations[self._behavior], step.transitions[self._behavior]
        values = {**obs, **step.outputs[self._behavior]}
        arrays = {name: np.array(values[name], dtype) for name, dtype in self._dtypes.items()}
        arrays["reward"] = np.array(transition.reward, np.float32)
        if mask is not None:
            arrays["action_mask"] = np.array(mask, bool)
        for agent in np.flatnonzero(step.scored if active is None else step.scored & active).tolist():
            self._running.setdefault(agent, []).append({name: array[agent] for name, array in arrays.items()})
            if transition.next.active is not None and not transition.next.active[agent]:
                self._finish(agent)
        if step.ended[0]:
            for agent in list(self._running):
                self._finish(agent)

    def _finish(self, agent: int) -> None:
        steps = self._running.pop(agent)
        episode = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
        self._episodes.append(episode | {"ended": np.arange(len(steps)) == len(steps) - 1})

    def discard_unfinished(self) -> None:
        self._running.clear()

    def arrays(self) -> files.Arrays:
        return files.concatenate(self._episodes)

    def summary(self) -> str:
        steps = sum(len(episode["reward"]) for episode in self._episodes)
        total_reward = sum(episode["reward"].sum() for episode in self._episodes)
        episodes = f"{len(self):,} episode{'s' * (len(self) != 1)}"
        return f"{episodes}, {steps:,} steps, mean return {total_reward / max(len(self), 1):.5g}"
