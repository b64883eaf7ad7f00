"""Offers a person the moves of a turn-based game, and checks the one that comes back."""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays
from ppo_jax.watch.readout import Readout, of_behavior
from ppo_jax.watch.server import Move

_MOST_DISABLED = 24  # a branch with more choices lists only the legal ones, apart from those on the board


def can_be_played(env: EnvInfo, behavior: str) -> bool:
    """Returns whether a behavior's agents take turns, and only choose among discrete actions."""
    roster = env.behaviors[behavior]
    leaves = spaces.leaves(roster.spec.action_space, "action")
    return roster.takes_turns and not any(isinstance(leaf, Box) for leaf in leaves.values())


class Moves:
    """The moves of a behavior that `can_be_played`. A move is a choice in each branch, counted from 0.

    Attributes:
        note: Why the env's names or areas are not used, if they do not fit.
    """

    def __init__(self, env: EnvInfo, behavior: str) -> None:
        spec = env.specs[behavior]
        self._leaves = spaces.leaves(spec.action_space, "action")
        self._sizes, self._firsts = np.array(spaces.choice_ranges(spec.action_space)).T
        self._starts = np.cumsum(self._sizes) - self._sizes  # in a mask
        readout = Readout(spec, behavior, env.action_names)
        self._names, self._keys, self.note = readout.names, readout.branch_keys, readout.note
        self._areas: Sequence[list[float] | None] = [None] * len(self._names)
        if (given := of_behavior(env.action_areas, behavior)) is not None:
            if areas := _checked_areas(given, len(self._names)):
                self._areas = areas
            else:
                self.note += (
                    f" The env's action_areas are not used. Give a list of {len(self._names):,}, each None "
                    "or (left, top, right, bottom) from 0 to 1."
                )
        self.withdraw()

    def offer(self, mask: np.ndarray | None) -> None:
        """Opens a new position, in which the choices of `mask` are legal."""
        self._position: str | None = secrets.token_hex(8)  # a count would repeat in a restarted viewer
        self._legal = np.ones(len(self._names), bool) if mask is None else mask.copy()

    def withdraw(self) -> None:
        self._position, self._legal = None, np.zeros(len(self._names), bool)

    def accept(self, move: Move) -> Arrays:
        """Returns the leaves of a move's action, and closes the position. Raises UsageError to refuse it."""
        if move.position != self._position:
            raise UsageError("That move was for another position, and was not played.")
        choices, sizes = move.choices, self._sizes.tolist()
        fits = len(choices) == len(sizes) and all(x < n for x, n in zip(choices, sizes, strict=True))
        if not (fits and self._legal[self._starts + choices].all()):
            raise UsageError("That move is not legal, and was not played.")
        self.withdraw()
        values = iter(self._firsts + choices)
        return {
            name: np.fromiter(values, leaf.dtype, math.prod(leaf.shape or ())).reshape(leaf.shape or ())
            for name, leaf in self._leaves.items()
        }

    def describe_action(self, actions: Arrays, slot: int) -> dict[str, object]:
        """Returns the `name` of one agent's action, and its `areas`."""
        values = np.concatenate([np.ravel(actions[name][slot]) for name in self._leaves])
        places = (self._starts + values - self._firsts).tolist()
        return {
            "name": ", ".join(self._names[place] for place in places),
            "areas": [area for place in places if (area := self._areas[place])],
        }

    def describe(self) -> dict[str, object]:
        """Returns a seat's `moves`. Their `position` is None unless the person is to move."""
        branches = []
        for key, start, size in zip(self._keys, self._starts.tolist(), self._sizes.tolist(), strict=True):
            own = slice(start, start + size)
            columns = zip(self._names[own], self._legal[own].tolist(), self._areas[own], strict=True)
            choices = [
                {"choice": choice, "name": name, "legal": legal, "area": area}
                for choice, (name, legal, area) in enumerate(columns)
                if legal or area or size <= _MOST_DISABLED
            ]
            branches.append({"key": key, "size": size, "choices": choices})
        return {"position": self._position, "branches": branches}


def _checked_areas(given: object, count: int) -> list[list[float] | None] | None:
    if not (isinstance(given, list | tuple | np.ndarray) and len(given) == count):
        return None
    try:
        areas = [None if area is None else [float(edge) for edge in area] for area in given]
        boxes = (area for area in areas if area is not None)
        fits = all(0 <= left < right <= 1 and 0 <= top < bottom <= 1 for left, top, right, bottom in boxes)
    except (TypeError, ValueError):
        return None
    return areas if fits else None
