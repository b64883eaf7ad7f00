"""Collects the steps of episodes into the arrays of a demonstrations file."""

import bisect

import numpy as np

from ppo_jax.demos import files
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.spaces import Arrays


class DemoRecorder:
    """Records the focus of an `EpisodeRunner`, without any agents that an opponent plays.

    Each agent gives an episode of its own, from when it joins until it leaves. `len` counts finished ones.
    """

    def __init__(self) -> None:
        self._running: dict[int, tuple[int, list[Arrays]]] = {}  # by slot: an episode's number, and its steps
        self._episodes: list[tuple[int, Arrays]] = []  # by that number, so in the order in which they began

    def __len__(self) -> int:
        return len(self._episodes)

    def add(self, runner: EpisodeRunner, ended: list[Episode]) -> None:
        """Takes the runner's last step, and the episodes that it ended."""
        buffers = runner.buffers
        if turn := runner.turn:
            arrays = turn.obs | {
                x: np.array(turn.outputs[x], leaf.dtype) for x, leaf in buffers.actions.items()
            }
            arrays["reward"] = np.zeros(len(turn.slots), np.float32)
            if turn.mask is not None:
                arrays["action_mask"] = turn.mask
            for row in np.flatnonzero(turn.counts).tolist():
                _, steps = self._running.setdefault(int(turn.slots[row]), (int(turn.episodes[row]), []))
                steps.append({name: array[row] for name, array in arrays.items()})
        for slot, (number, steps) in sorted(self._running.items()):
            steps[-1]["reward"] += buffers.score[slot]  # a game pays for a decision until the next
            has_left = runner.env.info.has_several_agents and not buffers.in_play[slot]
            if has_left or any(episode.number == number for episode in ended):
                del self._running[slot]
                episode = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
                episode["ended"] = np.arange(len(steps)) == len(steps) - 1
                episode["terminated"] = episode["ended"] & buffers.terminated[slot]
                bisect.insort(self._episodes, (number, episode), key=lambda x: x[0])

    def discard_unfinished(self) -> None:
        self._running.clear()

    def arrays(self) -> Arrays:
        return files.concatenate([episode for _, episode in self._episodes])

    def summary(self) -> str:
        steps = sum(len(episode["reward"]) for _, episode in self._episodes)
        total_reward = sum(episode["reward"].sum() for _, episode in self._episodes)
        episodes = f"{len(self):,} episode{'s' * (len(self) != 1)}"
        return f"{episodes}, {steps:,} steps, mean return {total_reward / max(len(self), 1):.5g}"
