"""This module records a batched env's decisions as they come, and lays them out as a rollout.

The learner takes a rollout as columns of consecutive steps. Here each agent's transitions go into the columns
end to end, in its own order. Where they stop, or a column does, the last one is marked as truncated, so that
its value is bootstrapped from the agent's next observation. So GAE never runs from one agent into another,
however they take turns.
"""

from typing import Any

import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.trajectory import EpisodeTotals, Rollout, Trajectory, TruncationObs
from ppo_jax.envs.batched.base import Arrays, Decisions, Endings, take_rows
from ppo_jax.envs.batched.episodes import Episodes
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.multi_agent import placeholder
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy

NONE = -1  # in place of a record's number


class DecisionLog:
    """A DecisionLog holds one behavior's decisions since the last update, each as a numbered record.

    A record is open until its agent decides again or ends, and then it is a transition. Open ones stay for
    the next rollout. A truncated episode's last observation gets a record too, which is never open.

    Args:
        shape: `[steps, columns]` of a rollout.
        alignment: Each agent's transitions start at a multiple of so many steps. The rows between are absent.
        clips_rewards: Whether to keep only the sign of each reward.
    """

    def __init__(
        self, policy: Policy, shape: tuple[int, int], alignment: int, max_agents: int, clips_rewards: bool
    ) -> None:
        self._shape, self._alignment, self._clips_rewards = shape, alignment, clips_rewards
        self._capacity = shape[0] * shape[1]
        size, layout = (
            2 * self._capacity + max_agents,
            policy.actions,
        )  # what is never written takes no memory
        leaves = spaces.leaves(policy.spec.observation_space, "obs")
        self._obs = {
            name: np.zeros((size, *(x.shape or ())), spaces.dtype_of(x)) for name, x in leaves.items()
        }
        self._mask = np.zeros((size, sum(layout.branches)), bool) if policy.spec.masked else None
        self._memory = np.zeros((size, policy.memory_size), np.float32)
        self._action = Action(
            np.zeros((size, len(layout.branches)), np.int32),  # type: ignore[arg-type]
            np.zeros((size, layout.size), np.float32),  # type: ignore[arg-type]
        )
        self._log_prob, self._reward, self._discounted = np.zeros((3, size), np.float32)
        self._episode_return, self._episode_length = np.zeros((2, size), np.float32)
        self._is_transition, self._terminated, self._truncated, self._in_lesson = np.zeros((4, size), bool)
        self._slot, self._successor = np.zeros((2, size), np.int32)
        self._count = 0
        # By slot: its open record, its transitions in this rollout, and its discounted return so far.
        self._open, self._transitions = np.full(max_agents, NONE), np.zeros(max_agents, np.int64)
        self._discounted_so_far = np.zeros(max_agents, np.float32)
        for name, leaf in leaves.items():  # absent rows repeat record 0, so it must always be valid
            self._obs[name][0] = placeholder(leaf)
        if self._mask is not None:
            self._mask[0] = True

    def end(self, endings: Endings, memory: np.ndarray, gamma: float) -> np.ndarray:
        """Closes the records of agents whose episode ended, and returns the number of each, or `NONE`.

        Args:
            memory: By slot, after each agent's last decision.
        """
        records = self._open[endings.slots]
        rows = np.flatnonzero(records != NONE)
        slots, truncated = endings.slots[rows], endings.truncated[rows]
        closed = self._close(slots, endings.reward[rows], gamma)
        self._terminated[closed], self._truncated[closed] = ~truncated, truncated
        self._discounted_so_far[endings.slots] = 0
        if truncated.any():
            last_obs = take_rows(endings.obs, rows[truncated])
            self._successor[closed[truncated]] = self._append(slots[truncated], last_obs, memory)
        return records

    def add_episodes(self, records: np.ndarray, episodes: Episodes, began_in_lesson: np.ndarray) -> None:
        """Notes the figures of ended episodes at their last records, which are `[episodes]`."""
        is_kept = records != NONE
        self._episode_return[records[is_kept]] = episodes.returns[is_kept]
        self._episode_length[records[is_kept]] = episodes.lengths[is_kept]
        self._in_lesson[records[is_kept]] = began_in_lesson[is_kept]

    def decide(self, decisions: Decisions, memory: np.ndarray, gamma: float) -> None:
        """Closes the records of agents that ask again, and opens one for each decision."""
        rows = np.flatnonzero(self._open[decisions.slots] != NONE)
        closed = self._close(decisions.slots[rows], decisions.reward[rows], gamma)
        self._successor[closed] = self._count + rows
        records = self._open[decisions.slots] = self._append(decisions.slots, decisions.obs, memory)
        if self._mask is not None:
            self._mask[records] = decisions.mask

    def store_actions(self, slots: np.ndarray, action: Action, log_prob: np.ndarray) -> None:
        """Adds to the open records of `slots` what the policy chose."""
        records = self._open[slots]
        for stored, chosen in zip((*self._action, self._log_prob), (*action, log_prob), strict=True):
            stored[records] = chosen  # type: ignore[index]

    def is_full(self) -> bool:
        """Returns whether the transitions might no longer fit after one more exchange."""
        return bool(self._aligned(self._transitions + (self._open != NONE)).sum() > self._capacity)

    def open_records(self) -> int:
        return int((self._open != NONE).sum())

    def take_rollout(self) -> tuple[Rollout, np.ndarray]:
        """Removes the transitions, and returns them as a rollout, with each row's record or `NONE`."""
        records, is_cut = self._lay_out()
        active, rows = records != NONE, np.maximum(records, 0)

        def read(array: np.ndarray) -> Any:
            return np.where(active, array[rows], array.dtype.type(0))

        terminated = read(self._terminated)
        truncated = read(self._truncated) | (is_cut & ~terminated)
        trajectory = Trajectory(
            observation=Observation(
                take_rows(self._obs, rows),  # type: ignore[arg-type]
                None if self._mask is None else self._mask[rows],  # type: ignore[arg-type]
                active,  # type: ignore[arg-type]
            ),
            memory=self._memory[rows],  # type: ignore[arg-type]
            action=Action(*(part[rows] for part in self._action)),
            log_prob=read(self._log_prob),
            reward=read(self._reward),
            terminated=terminated,
            truncated=truncated,
            metrics={},
            env_done=None,
            episodes=EpisodeTotals(*map(read, (self._episode_return, self._episode_length, self._in_lesson))),
        )
        successors = np.where(truncated, self._successor[rows], 0)
        final = TruncationObs(take_rows(self._obs, successors), self._memory[successors])  # type: ignore[arg-type]
        rollout = Rollout(trajectory, final, read(self._discounted))
        self._keep_open_records()
        return rollout, records

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's record, and whether it is the last of its piece, both `[steps, columns]`."""
        transitions = np.flatnonzero(self._is_transition[: self._count])
        transitions = transitions[np.argsort(self._slot[transitions], kind="stable")]
        counts, slots = self._transitions, self._slot[transitions]
        rank = np.arange(len(transitions)) - (counts.cumsum() - counts)[slots]
        places = (self._aligned(counts).cumsum() - self._aligned(counts))[slots] + rank
        records, is_cut, (steps, columns) = (
            np.full(self._capacity, NONE),
            np.zeros(self._capacity, bool),
            self._shape,
        )
        records[places] = transitions
        is_cut[places] = (rank == counts[slots] - 1) | (places % steps == steps - 1)
        return records.reshape(columns, steps).T.copy(), is_cut.reshape(columns, steps).T.copy()

    def _keep_open_records(self) -> None:
        slots = np.flatnonzero(self._open != NONE)
        kept, count = self._open[slots], len(slots)
        masks = [] if self._mask is None else [self._mask]
        for array in (*self._obs.values(), *masks, self._memory, *self._action, self._log_prob, self._slot):
            array[:count] = array[kept]  # type: ignore[index]
        for flags in (self._is_transition, self._terminated, self._truncated, self._in_lesson):
            flags[: self._count] = False
        self._episode_return[: self._count], self._episode_length[: self._count] = 0, 0
        self._open[slots], self._transitions[:], self._count = np.arange(count), 0, count

    def _aligned(self, counts: np.ndarray) -> np.ndarray:
        return -(-counts // self._alignment) * self._alignment

    def _append(self, slots: np.ndarray, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        new = slice(self._count, self._count + len(slots))
        for name, stored in self._obs.items():
            stored[new] = obs[name]
        self._memory[new], self._slot[new], self._count = memory[slots], slots, new.stop
        return np.arange(new.start, new.stop)

    def _close(self, slots: np.ndarray, reward: np.ndarray, gamma: float) -> np.ndarray:
        records, reward = self._open[slots], np.sign(reward) if self._clips_rewards else reward
        discounted = self._discounted_so_far[slots] = gamma * self._discounted_so_far[slots] + reward
        self._reward[records], self._discounted[records], self._is_transition[records] = (
            reward,
            discounted,
            True,
        )
        self._open[slots] = NONE
        self._transitions[slots] += 1
        return records
