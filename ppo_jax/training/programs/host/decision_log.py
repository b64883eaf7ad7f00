"""Records a game's decisions as they come, and lays them out as a rollout.

The learner takes a rollout as columns of consecutive steps. Here each agent's transitions go into the columns
end to end, in its own order. Where they stop, or a column does, the last one is marked as truncated, so that
its value is bootstrapped from the agent's next observation. So GAE never runs from one agent into another,
however they take turns.
"""

from typing import Any

import numpy as np

from ppo_jax.algo.trajectory import Rollout, Trajectory, TruncationObs
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.policy import outliers
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.host.group_log import BLANK, LINKS, GroupLog, group_steps


class DecisionLog:
    """Holds one behavior's decisions that have not been learned from, each as a numbered record.

    A record is open until its agent decides again or ends, and then it is a transition. A truncated episode's
    last observation gets a record too, which is never either. A rollout takes the oldest transitions, in
    whole sequences for a policy with memory, and the others stay for the next. So any number of agents fits.

    Args:
        shape: `[steps, columns]` of a rollout.
        groups: For a behavior with a group critic.

    Attributes:
        memory: By slot, after each agent's last decision.
    """

    def __init__(
        self,
        policy: Policy,
        shape: tuple[int, int],
        max_slots: int,
        gamma: float,
        groups: GroupLog | None = None,
    ) -> None:
        self._groups, self._group_fields = groups, groups.fields() if groups else {}
        self._shape, self._length, self._gamma = shape, policy.sequence_length, gamma
        self._sequences = shape[0] * shape[1] // self._length  # in a rollout
        blank = AgentBuffers(BufferLayout(policy.spec, 1))
        self._obs_names = list(blank.obs)
        self._records: Arrays = {
            **blank.shown(),
            "memory": np.zeros((1, policy.memory_size), np.float32),
            "discrete": np.zeros((1, len(policy.actions.branches)), np.int32),
            "continuous": np.zeros((1, policy.actions.size), np.float32),
            **{name: np.zeros(1, np.float32) for name in ("log_prob", "reward")},
            **{name: np.zeros(1, bool) for name in ("is_transition", "terminated", "truncated")},
            **{name: np.zeros(1, np.int64) for name in ("slot", "successor")},
            **self._group_fields,
        }
        self._count = 1
        self.memory = np.zeros((max_slots, policy.memory_size), np.float32)
        # By slot: its open record, its transitions, and the discounted return of those that were taken.
        self._open, self._transitions = np.zeros((2, max_slots), np.int64)
        self._discounted = [0.0] * max_slots
        self._used_slots = 0

    def add(self, buffers: AgentBuffers, deciding: np.ndarray) -> None:
        """Takes the env's report. `deciding` are the slots whose new decisions are to be learned from."""
        self._used_slots = len(buffers)
        records = self._records
        opened = self._open[: len(buffers)]
        before, ended = opened.copy(), buffers.terminated | buffers.truncated
        records["reward"][opened] += buffers.reward * (opened != BLANK)
        slots = np.flatnonzero((opened != BLANK) & (ended | buffers.decides))
        closed = opened[slots]
        records["is_transition"][closed] = True
        self._transitions[slots] += 1
        opened[slots] = BLANK
        if ended.any():
            records["reward"][closed[buffers.faulted[slots]]] = np.nan  # which marks a void step
            records["terminated"][closed] = buffers.terminated[slots]
            records["truncated"][closed] = buffers.truncated[slots]
            is_cut = buffers.truncated[slots]
            last_records = self._append(slots[is_cut], buffers.final_obs)
            self._records["successor"][closed[is_cut]] = last_records
            self.memory[: len(buffers)][ended] = 0
            slots, closed = slots[~ended[slots]], closed[~ended[slots]]
        opened[deciding] = self._append(deciding, buffers.shown())
        self._records["successor"][closed] = opened[slots]
        if self._groups:
            self._groups.add(self._records, buffers, before, opened)

    def store_actions(self, slots: np.ndarray, outputs: Arrays) -> None:
        """Adds to the open records of `slots` what the policy chose."""
        for name in ("discrete", "continuous", "log_prob"):
            self._records[name][self._open[slots]] = outputs[name]

    def is_full(self) -> bool:
        return bool((self._transitions[: self._used_slots] // self._length).sum() >= self._sequences)

    def take_rollout(self, returns: Moments) -> Rollout:
        """Removes the oldest transitions, and returns them. Rows that they do not fill are absent.

        Args:
            returns: The reward normalizer's, in numpy's arrays.
        """
        rows, is_cut = self._lay_out()
        taken: dict[str, Any] = {name: array[rows] for name, array in self._records.items()}
        truncated = taken["truncated"] | (is_cut & ~taken["terminated"])
        successors = np.where(truncated, taken["successor"], BLANK)
        final: dict[str, Any] = {
            name: self._records[name][successors] for name in (*self._obs_names, "memory")
        }
        trajectory = Trajectory(
            observation=Observation(
                {name: taken[name] for name in self._obs_names}, taken.get("mask"), taken["is_transition"]
            ),
            memory=taken["memory"],
            action=Action(taken["discrete"], taken["continuous"]),
            log_prob=taken["log_prob"],
            reward=taken["reward"],
            terminated=taken["terminated"],
            truncated=truncated,
            metrics={},
            env_done=None,
        )
        groups = group_steps(self._records, rows, trajectory.ended, self._obs_names) if self._groups else None
        self._remove(rows)
        memory = final.pop("memory")
        return Rollout(
            trajectory, TruncationObs(final, memory), self._running_returns(taken, returns), groups=groups
        )

    def _running_returns(self, taken: Arrays, returns: Moments) -> Any:
        """Returns the discounted return up to each row. Down the columns, each agent's rows are in order."""
        counted, ended = (
            taken["is_transition"] & np.isfinite(taken["reward"]),
            taken["terminated"] | taken["truncated"],
        )
        rewards = outliers.limited_rewards(returns, taken["reward"], ended, counted, self._gamma, xp=np)
        running, so_far = np.zeros(rewards.size, np.float32), self._discounted
        columns = (x.T[taken["is_transition"].T].tolist() for x in (taken["slot"], rewards, ended))
        for row, (slot, reward, is_last) in enumerate(zip(*columns, strict=True)):
            running[row] = so_far[slot] = self._gamma * so_far[slot] + reward
            if is_last:
                so_far[slot] = 0.0
        return running.reshape(rewards.T.shape).T.copy()

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's record, and whether it is the last of its piece, both `[steps, columns]`."""
        slot_of, counts = self._records["slot"], self._transitions[: max(self._used_slots, 1)]
        records = np.flatnonzero(self._records["is_transition"][: self._count])
        records = records[np.argsort(slot_of[records], kind="stable")]
        rank = np.arange(len(records)) - (counts.cumsum() - counts)[slot_of[records]]
        sequence_ends = records[(rank + 1) % self._length == 0]
        oldest_sequences = np.sort(sequence_ends)[: self._sequences]
        taken = self._length * np.bincount(slot_of[oldest_sequences], minlength=len(counts))
        counts -= taken
        of_slot = taken[slot_of[records]]
        steps, columns = self._shape
        rows, is_cut = np.full(steps * columns, BLANK), np.zeros(steps * columns, bool)
        rows[: taken.sum()] = records[rank < of_slot]
        is_cut[: taken.sum()] = (rank + 1 == of_slot)[rank < of_slot]
        is_cut[steps - 1 : taken.sum() : steps] = True
        return rows.reshape(columns, steps).T.copy(), is_cut.reshape(columns, steps).T.copy()

    def _remove(self, taken: np.ndarray) -> None:
        """Keeps the other transitions, the open records and all that those link to, and numbers them anew."""
        records = self._records
        records["is_transition"][taken] = False
        is_waiting = records["is_transition"][: self._count].copy()
        is_kept, links = is_waiting.copy(), ["successor", *(LINKS if self._groups else ())]
        is_kept[self._open] = True
        for linked in [records[name][: self._count][is_kept] for name in links]:
            is_kept[linked] = True
        is_kept[BLANK] = True
        new_numbers, self._count = is_kept.cumsum() - 1, int(is_kept.sum())
        for array in records.values():
            array[: self._count] = array[: len(is_kept)][is_kept]
        for name in links:
            records[name][: self._count] = new_numbers[records[name][: self._count]]
        self._open = new_numbers[self._open]
        if self._groups:
            self._groups.renumber(is_waiting, new_numbers)

    def _append(self, slots: np.ndarray, shown: Arrays) -> np.ndarray:
        """Adds a record for each slot, with its row of the arrays `shown`, and returns their numbers."""
        new = slice(self._count, self._count + len(slots))
        if new.stop > len(self._records["slot"]):
            self._records = {
                name: np.resize(x, (2 * new.stop, *x.shape[1:])) for name, x in self._records.items()
            }
        for name, array in shown.items():
            self._records[name][new] = array[slots]
        for name in ("reward", "is_transition", "terminated", "truncated", "successor", *self._group_fields):
            self._records[name][new] = 0
        self._records["memory"][new] = self.memory[slots]
        self._records["slot"][new] = slots
        self._count = new.stop
        return np.arange(new.start, new.stop)
