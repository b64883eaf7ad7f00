"""Saves the copies' running episodes as their seeds and actions, and restores them by replay.

An env's own state is out of reach: many envs cannot be pickled, and some that can be then act differently.
"""

from collections.abc import Callable, Sequence

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.adapters.copies.commands import IDLE, RESET, STEP, WAIT, SharedBuffers
from ppo_jax.envs.adapters.copies.slice import Answer
from ppo_jax.spaces import Arrays

MAX_STEPS = 100_000  # a longer episode is not replayed, so that neither checkpoints nor resuming grow forever
_SPARE_STEPS = 256


class EpisodeLog:
    """Keeps the actions of the episodes that are running in `buffers`.

    Its state has `seeds`, `steps`, the last `rewards` and (unless all are 0) `lessons`, each `[envs]`, and
    the leaves of the actions, `[steps, envs, ...]`. Each env's episode is the last of those steps.
    """

    def __init__(self, buffers: SharedBuffers) -> None:
        self._buffers, self._layout = buffers, buffers.layout.action
        self._ones = np.ones_like(buffers.episode_steps)  # which adds faster than a scalar
        # The rows of past steps never change, so that `state_dict` can hand out views of them.
        self._words, self._length = self._layout.zeros(0), 0
        self._ahead: np.ndarray | None = None  # the only envs that the last row has actions of

    def record_step(self) -> None:
        """Logs the step that the envs are about to take."""
        self._add_row()
        self._words[self._length - 1] = self._buffers.action_words
        self._buffers.episode_steps += self._ones

    def record_half(self, half: int, rows: np.ndarray) -> None:
        """Logs the step that the envs in `rows` are about to take. Half 1 completes the row of half 0."""
        if half == 0:
            self._add_row()
        self._words[self._length - 1] = self._buffers.action_words
        self._buffers.episode_steps[rows] += 1
        self._ahead = None if half else rows

    def _add_row(self) -> None:
        if self._length == len(self._words):
            self._start_from(self._running_actions())
        self._length += 1

    def _start_from(self, actions: np.ndarray) -> None:
        """Replaces the log by `actions`, with room for as many again."""
        self._words, self._length = self._layout.zeros(2 * len(actions) + _SPARE_STEPS), len(actions)
        self._words[: len(actions)] = actions

    def _running_actions(self) -> np.ndarray:
        first = max(self._length - _steps_to_replay(self._buffers.episode_steps), 0)
        return self._words[first : self._length]

    def state_dict(self) -> Arrays:
        buffers, actions = self._buffers, self._layout.views(self._running_actions())
        state = {name: leaf for name, leaf in actions.items() if leaf.size}  # a checkpoint takes no empty one
        state |= {"seeds": buffers.seed.copy(), "steps": buffers.episode_steps.astype(np.int64)}
        state["rewards"] = np.where(buffers.episode_steps > 0, buffers.reward, np.float32(0))
        if buffers.episode_lesson.any():
            state["lessons"] = buffers.episode_lesson.copy()
        return state

    def replay(self, saved: Arrays, envs: slice, run_commands: Callable[[], None]) -> np.ndarray:
        """Plays the saved episodes again. Returns which envs got to their last step, in whatever state.

        Args:
            envs: The place of these envs among those in `saved`.
        """
        buffers, steps = self._buffers, saved["steps"][envs]
        actions = self._layout.zeros(_steps_to_replay(steps))
        for name, leaf in self._layout.views(actions).items():
            # Actions that are missing or do not fit stay 0, and their episodes then end up elsewhere.
            if name in saved and (recent := saved[name][-len(leaf) :, envs]).shape == leaf.shape:
                leaf[...] = recent

        buffers.seed[:] = saved["seeds"][envs]
        buffers.lesson[:] = saved["lessons"][envs] if "lessons" in saved else 0
        on_track = self._play(
            slice(None), self._layout.views(actions), steps, steps <= MAX_STEPS, run_commands
        )
        buffers.episode_steps[:] = steps
        self._start_from(actions)
        return on_track

    def episode_of(self, row: int) -> Arrays:
        """Returns one env's running episode: its `seed` and `lesson`, and its actions, `[steps, ...]`."""
        buffers, steps = self._buffers, int(self._buffers.episode_steps[row])
        if steps > MAX_STEPS:
            return {}
        end = self._length - (self._ahead is not None and row not in self._ahead)
        actions = {
            name: x[:, row].copy() for name, x in self._layout.views(self._words[end - steps : end]).items()
        }
        return {
            "seed": np.array(buffers.seed[row]),
            "lesson": np.array(buffers.episode_lesson[row]),
            **actions,
        }

    def restore(self, rows: range, pending: Sequence[int], run: Callable[[], Answer | None]) -> list[int]:
        """Replays a dead worker's episodes in a new one, as a `Restore`. The buffers end as they were."""
        buffers, own = self._buffers, slice(rows.start, rows.stop)
        steps = buffers.episode_steps[own].astype(np.int64)
        is_wanted = np.isin(buffers.command[own], (STEP, WAIT))
        steps -= np.isin(rows, pending) & is_wanted  # their last action is logged, and has yet to be taken
        on_track = is_wanted & (steps < MAX_STEPS)
        longest = steps[on_track].max(initial=0)
        actions = {name: np.zeros((longest, *x[own].shape), x.dtype) for name, x in buffers.actions.items()}
        for index in np.flatnonzero(on_track).tolist():
            episode = self.episode_of(rows[index])
            for name, leaf in actions.items():
                leaf[longest - steps[index] :, index] = episode[name][: steps[index]]

        def run_commands() -> None:
            for failure in answer.failures if (answer := run()) else ():
                on_track[failure.row - rows.start] = False

        with buffers.kept(own) as before:
            buffers.lesson[own] = buffers.episode_lesson[own]
            self._play(own, actions, steps, on_track, run_commands)
            for name, leaf in buffers.shown().items():
                on_track &= (leaf[own] == before[name]).reshape(len(rows), -1).all(1)
        return [rows[index] for index in np.flatnonzero(is_wanted & ~on_track)]

    def _play(
        self, rows: slice, actions: Arrays, steps: np.ndarray, on_track: np.ndarray, run: Callable[[], None]
    ) -> np.ndarray:
        """Resets the envs that are `on_track`, and gives each the last `steps` of its actions.

        It clears `on_track` for those that cannot take them, and returns it.
        """
        buffers = self._buffers
        buffers.command[rows] = np.where(on_track, RESET, IDLE)
        run()
        for steps_left in range(len(next(iter(actions.values()))), 0, -1):
            for name, leaf in actions.items():
                buffers.actions[name][rows] = leaf[-steps_left]
            has_begun = steps >= steps_left
            on_track &= ~has_begun | _mask_allows_action(buffers, rows)
            buffers.command[rows] = np.where(on_track & has_begun, STEP, IDLE)
            run()
            on_track &= ~(buffers.terminated[rows] | buffers.truncated[rows])
        return on_track

    def paid_otherwise(self, saved: Arrays, envs: slice) -> np.ndarray:
        """Returns, after a replay, in which envs the last reward is not the saved one: bool `[envs]`."""
        rewards = self._buffers.reward
        return rewards != (saved["rewards"][envs] if "rewards" in saved else rewards)  # older runs lack them


def merge(parts: Sequence[Arrays]) -> Arrays:
    """Joins the states of several hosts along the env axis. Actions are aligned at their last step."""
    merged = {}
    for name in sorted({name for part in parts for name in part}):
        longest = max((part[name] for part in parts if name in part), key=len)
        padded = np.zeros((len(parts), *longest.shape), longest.dtype)
        for host, part in enumerate(parts):
            if name in part:
                padded[host, len(longest) - len(part[name]) :] = part[name]
        merged[name] = np.concatenate(padded, axis=0 if longest.ndim == 1 else 1)
    return merged


def _steps_to_replay(episode_steps: np.ndarray) -> int:
    return int(episode_steps[episode_steps <= MAX_STEPS].max(initial=0))


def _mask_allows_action(buffers: SharedBuffers, rows: slice) -> np.ndarray:
    """Returns for each env in `rows` whether its mask allows the action in `buffers`."""
    num_envs, layout = len(buffers.reward[rows]), buffers.layout
    if buffers.mask is None:
        return np.ones(num_envs, bool)
    choices = [
        buffers.actions[name][rows].reshape(num_envs, -1) - spaces.choices(leaf)[1]
        for name, leaf in layout.action_leaves.items()
        if not isinstance(leaf, Box)
    ]
    taken = np.hstack(choices) + layout.branch_starts
    return np.logical_and.reduce(np.take_along_axis(buffers.mask[rows], taken, 1), 1)
