"""Notes beside each decision in a game who else was in its agent's group, for the group critic."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ppo_jax.algo.trajectory import GroupSteps, Members
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.policy.distributions import Action
from ppo_jax.spaces import Arrays

BLANK = 0  # the record that absent rows repeat, and that stands for none
LINKS = ("others", "others_after")  # the fields that hold the numbers of the other members' records

Groups = Mapping[int, Sequence[int]]  # the records of each one's members


class GroupLog:
    """Fills the `fields` of a `DecisionLog`'s records.

    Members may decide at different times, so each is seen as it was at its latest decision. One that leaves
    is also paid what the group earns until the next of the others reports, whose return it then shares.

    Args:
        room: The most members that the critic sees at once, the agent itself included.
    """

    def __init__(self, room: int, max_slots: int) -> None:
        self._others = room - 1
        self._earned = np.zeros(max_slots)  # by slot: all rewards of its group, as of its last report
        self._totals: dict[int, float] = {}  # the same by group, as of the last report of any member
        self._owed: dict[int, float] = {}  # by the last record of each that has left, its `_earned` then

    def fields(self) -> Arrays:
        """Returns the blank record's."""
        links = {name: np.zeros((1, self._others), np.int64) for name in LINKS}
        return {"group": np.zeros(1, np.int64), "group_reward": np.zeros(1, np.float32), **links}

    def add(self, records: Arrays, buffers: AgentBuffers, before: np.ndarray, after: np.ndarray) -> None:
        """Takes a report, once the log has. `before` and `after` are each slot's open record."""
        group, successor = records["group"], records["successor"]
        reporting, deciding = (np.flatnonzero((x != BLANK) & (before != after)) for x in (before, after))
        closed, opened = before[reporting], after[deciding]
        is_cut, has_left = buffers.truncated[reporting], buffers.terminated[reporting]
        group[opened], group[successor[closed[is_cut]]] = buffers.group[deciding], group[closed[is_cut]]
        records["group_reward"][closed] = buffers.group_reward[reporting]
        self._earned[reporting] += buffers.group_reward[reporting]
        earned = self._earned[reporting]
        self._totals |= zip(group[closed].tolist(), earned.tolist(), strict=True)

        # A group's next episode may begin in the same report, and has no part in the end of this one.
        goes_on = (before != BLANK) & ~(buffers.terminated | buffers.truncated)
        remaining = _by_group(group, np.concatenate([after[goes_on], successor[closed[is_cut]]]))
        playing = _by_group(group, after[after != BLANK])
        self._link(records, "others", opened, playing)
        self._link(records, "others", successor[closed[is_cut]], remaining)
        records["others_after"][closed] = records["others"][successor[closed]]

        self._settle(records, set(group[closed].tolist()), remaining)
        self._link(records, "others_after", closed[has_left], remaining)
        heard_from = set(group[closed[~has_left]].tolist())
        for record, total in zip(closed[has_left].tolist(), earned[has_left].tolist(), strict=True):
            if group[record] in remaining and group[record] not in heard_from:
                self._owed[record] = total

        joining = deciding[~goes_on[deciding] | (group[opened] != group[before[deciding]])]
        self._totals = {name: self._totals.get(name, 0.0) for name in playing}
        self._earned[joining] = [self._totals.get(name, 0.0) for name in group[after[joining]].tolist()]

    def _settle(self, records: Arrays, reported: set[int], remaining: Groups) -> None:
        """Pays those that left earlier, if their group has now reported."""
        for record in [x for x in self._owed if records["group"][x] in reported]:
            since = self._totals[records["group"][record]] - self._owed.pop(record)
            records["reward"][record] += since
            records["group_reward"][record] += since
            self._link(records, "others_after", np.array([record]), remaining)

    def _link(self, records: Arrays, field: str, numbers: np.ndarray, groups: Groups) -> None:
        """Of a group that is too large, the members that have decided last are seen."""
        records[field][numbers] = BLANK
        for record, group in zip(numbers.tolist(), records["group"][numbers].tolist(), strict=True):
            others = [x for x in groups.get(group, ())[: self._others + 1] if x != record][: self._others]
            records[field][record, : len(others)] = others

    def renumber(self, is_waiting: np.ndarray, new_numbers: np.ndarray) -> None:
        """Follows the log's records. One that has been learned from can be paid no more."""
        self._owed = {int(new_numbers[x]): total for x, total in self._owed.items() if is_waiting[x]}


def _by_group(group_of: np.ndarray, records: np.ndarray) -> Groups:
    """Returns the records by group, the latest first."""
    groups, latest_first = collections.defaultdict(list), np.sort(records)[::-1]
    for record, group in zip(latest_first.tolist(), group_of[latest_first].tolist(), strict=True):
        if group:
            groups[group].append(record)
    return dict(groups)


def group_steps(records: Arrays, rows: np.ndarray, ends: ArrayLike, obs_names: Sequence[str]) -> GroupSteps:
    """Returns the groups of a rollout whose records are `rows`, `[steps, columns]`."""
    is_member = (records["group"][rows] != 0).astype(np.int32)

    def members(first: np.ndarray, field: str) -> tuple[Members, np.ndarray]:
        numbers = np.concatenate([first[..., None], records[field][rows]], -1)
        obs = {name: records[name][numbers] for name in obs_names}
        group = np.broadcast_to(is_member[..., None], numbers.shape)
        return Members(obs, records["memory"][numbers], group, numbers != BLANK), numbers  # type: ignore[arg-type]

    before, numbers = members(rows, "others")
    after, _ = members(records["successor"][rows], "others_after")
    action = Action(records["discrete"][numbers], records["continuous"][numbers])  # type: ignore[arg-type]
    places = np.full(len(records["group"]), -1, np.int32)
    places[rows.ravel()] = np.arange(rows.size)
    places[BLANK] = -1
    heirs = places[records["others_after"][rows].max(-1, initial=BLANK)]  # whose decision is the latest
    return GroupSteps(before, after, action, records["group_reward"][rows], ends, heirs)  # type: ignore[arg-type]
