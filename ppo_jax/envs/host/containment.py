"""Keeps a fault of a host env to the episodes that it happened in, by what the buffers then show."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.checks import WHOLE_BATCH, EnvError

Buffers = Mapping[str, AgentBuffers]
Slots = dict[str, np.ndarray]  # the numbers of some, by behavior

_NONE = np.zeros(0, np.int64)


class Containment:
    """Marks the slots whose last step is void, and hides the agents that wait for their episode to end.

    An agent waits if its env cannot be told to start again. All its steps are void until then.

    Attributes:
        has_marks: Whether `unmark` has anything to do.
    """

    def __init__(self) -> None:
        self.has_marks = False
        self._void: Slots = {}
        self._waiting: dict[str, dict[int, int]] = {}  # by behavior and slot: the steps so far
        self._hidden: Slots = {}  # those that wait, and that the env has asked for an action
        self._masks: dict[tuple[str, int], np.ndarray] = {}  # of those, by behavior and slot
        self._random = np.random.default_rng(0)

    @property
    def longest_wait(self) -> int:
        return max((steps for slots in self._waiting.values() for steps in slots.values()), default=0)

    def unmark(self, buffers: Buffers, envs: np.ndarray | None) -> None:
        """Gives the buffers back to the adapter as it left them, for all envs or those numbered."""
        for name, held in buffers.items():
            held.faulted[slice(None) if envs is None else held.slots_of(envs)] = False
            hidden = self._hidden.pop(name, _NONE)
            held.decides[hidden] = True
            for slot in hidden.tolist() if held.mask is not None else ():
                self._choose_allowed(held, slot, self._masks[name, slot])
        self._void, self._masks = {}, {}
        self.has_marks = any(self._waiting.values()) or any(x.faulted.any() for x in buffers.values())

    def count_step(self, buffers: Buffers) -> None:
        """Voids the step of every agent that waited for it, and releases those whose episode it ended."""
        for name, waiting in self._waiting.items():
            self.void({name: np.array(list(waiting), np.int64)})
            self._waiting[name] = {x: steps + 1 for x, steps in waiting.items() if not buffers[name].done[x]}

    def void(self, slots: Slots) -> None:
        for name, numbers in slots.items():
            self._void[name] = np.union1d(self._void.get(name, _NONE), numbers)

    def wait(self, slots: Slots) -> None:
        for name, numbers in slots.items():
            self._waiting.setdefault(name, {}).update(dict.fromkeys(numbers.tolist(), 0))

    def release(self, slots: Slots) -> None:
        """Ends the wait of agents whose env has started again."""
        for name, numbers in slots.items():
            for slot in numbers.tolist():
                self._waiting.get(name, {}).pop(slot, None)
            self._hidden[name] = np.setdiff1d(self._hidden.get(name, _NONE), numbers)

    def mark(self, buffers: Buffers) -> None:
        """Writes all that into the buffers."""
        self.has_marks |= any(map(len, self._void.values())) or any(self._waiting.values())
        for name, void in self._void.items():
            held = buffers[name]
            held.clear_outcome(void)
            for leaf in held.final_obs.values():
                leaf[void] = 0
            held.faulted[void] = held.terminated[void] = held.done[void] = True
        for name, slots in self._waiting.items():
            held, waiting = buffers[name], np.array(list(slots), np.int64)
            asked = waiting[held.decides[waiting]]
            self._hidden[name] = np.union1d(self._hidden.get(name, _NONE), asked)
            if held.mask is not None:
                self._masks |= {(name, slot): held.mask[slot].copy() for slot in asked.tolist()}
            held.decides[waiting] = False
            held.clear_obs(waiting)

    def _choose_allowed(self, held: AgentBuffers, slot: int, mask: np.ndarray) -> None:
        """Gives a hidden agent choices that its mask allows, since no policy has seen that."""
        if np.logical_or.reduceat(mask, held.layout.branch_starts).all():
            leaves = {path: x for path, x in held.layout.action_leaves.items() if not isinstance(x, Box)}
            for path, action in spaces.random_action(leaves, mask, self._random).items():
                held.actions[path][slot] = action


def slots_of(failure: EnvError, buffers: Buffers) -> Slots:
    """Returns the slots whose episodes a failure has ended."""
    if failure.slots is not None:
        return dict(failure.slots)
    if failure.row == WHOLE_BATCH:
        return {name: np.arange(len(held)) for name, held in buffers.items()}
    return {name: held.slots_of(np.array([failure.row])) for name, held in buffers.items()}


def non_finite(
    buffers: Buffers, envs: np.ndarray | None, known: Sequence[EnvError], lockstep: bool
) -> list[EnvError]:
    """Returns a failure for each env with NaN or infinity, of all or those numbered, but the `known`."""
    found: dict[object, EnvError] = {}
    for name, held in buffers.items():
        in_outcome, in_obs = held.non_finite()
        is_looked_at = np.full(len(held), envs is None)
        is_looked_at[_NONE if envs is None else held.slots_of(envs)] = True
        for failure in known:
            is_looked_at[slots_of(failure, buffers).get(name, _NONE)] = False
        is_read = held.decides | in_outcome
        held.clear_obs(np.flatnonzero(is_looked_at & in_obs & ~is_read))
        for slot in np.flatnonzero(is_looked_at & is_read & (in_outcome | in_obs)).tolist():
            failure = held.describe_non_finite(slot)
            failure.in_reset = bool(held.done[slot] and not in_outcome[slot])
            failure.slots = None if lockstep else {name: np.array([slot])}
            key = failure.row if lockstep else (name, slot)
            if key not in found or found[key].in_reset:
                found[key] = failure
    return list(found.values())
