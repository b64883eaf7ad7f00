"""Turns the keys that a person holds down into an action."""

from collections.abc import Collection, Mapping

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax import spaces
from ppo_jax.demos.functions import checked_action
from ppo_jax.envs.multi_agent import placeholder
from ppo_jax.errors import UsageError

NO_KEY = "none"  # in `--keys`, the action while no key is down

# By default, each pair takes one part of the action to its lowest and its highest value.
_KEY_PAIRS = [("ArrowLeft", "ArrowRight"), ("ArrowDown", "ArrowUp"), ("a", "d"), ("s", "w")]


class Keyboard:
    """Maps keys to actions. Keys have the names of a browser's `KeyboardEvent.key`.

    Args:
        bindings: Actions by key, as in `--keys`. By default, arrows and digits choose a Discrete action,
            and pairs of keys steer the parts of any other.

    Attributes:
        keys: The keys that do something.
        help: A line about them for the page.
    """

    def __init__(self, space: gymnasium.Space, bindings: Mapping[str, object] | None) -> None:
        self._space, self._leaves = space, spaces.leaves(space, "action")
        self._discrete = {name: leaf for name, leaf in self._leaves.items() if not isinstance(leaf, Box)}
        if bindings is None and isinstance(space, Discrete):
            first, count = int(space.start), int(space.n)
            digits = {str(i + 1): first + i for i in range(min(count, 9))}
            bindings = {"ArrowLeft": first, "ArrowRight": first + count - 1} | digits
        self._actions = {
            key: checked_action(space, action, f"For {key}, --keys has", warned=set())
            for key, action in (bindings or {}).items()
        }
        if bindings:
            self.keys = [key for key in bindings if key != NO_KEY]
            self.help = ", ".join(f"{key}: {action}" for key, action in bindings.items())
            return
        parts = sum(int(np.prod(leaf.shape or ())) for leaf in self._leaves.values())
        if parts > len(_KEY_PAIRS):
            raise UsageError(
                f"The action has {parts} parts, and the default keys serve {len(_KEY_PAIRS)}. Give --keys."
            )
        pairs = _KEY_PAIRS[:parts]
        self.keys = [key for pair in pairs for key in pair]
        self.help = ", ".join(
            f"{low} and {high}: part {i} of the action" for i, (low, high) in enumerate(pairs)
        )

    def action(self, down: Collection[str], mask: np.ndarray | None) -> object:
        """Returns the action for the keys that are `down`, or None to wait if they give none that is allowed.

        Where the mask leaves only one action, that is taken without a key.
        """
        if mask is None:
            return self._pressed_action(down)
        branch_masks = np.split(mask, np.cumsum(spaces.branches(self._space), dtype=int)[:-1])
        if len(self._discrete) == len(self._leaves) and all(allowed.sum() == 1 for allowed in branch_masks):
            forced = spaces.random_action(self._leaves, mask, np.random.default_rng(0))
            return spaces.unflatten(self._space, forced, "action")
        if (action := self._pressed_action(down)) is None:
            return None
        leaves = spaces.flatten(self._space, action, "action")
        choices = [np.ravel(leaves[name]) - spaces.choices(leaf)[1] for name, leaf in self._discrete.items()]
        pairs = zip(branch_masks, np.concatenate(choices), strict=True)
        return action if all(allowed[choice] for allowed, choice in pairs) else None

    def _pressed_action(self, down: Collection[str]) -> object:
        if self._actions:
            return next((self._actions[key] for key in (*down, NO_KEY) if key in self._actions), None)
        positions = iter([1 + (high in down) - (low in down) for low, high in _KEY_PAIRS])
        leaves = {}
        for name, leaf in self._leaves.items():
            values = [levels[next(positions)] for levels in _levels(leaf)]
            leaves[name] = np.array(values, leaf.dtype).reshape(leaf.shape or ())
        return spaces.unflatten(self._space, leaves, "action")


def _levels(leaf: spaces.Leaf) -> np.ndarray:
    """Returns the lowest, the resting and the highest value of each of a leaf's parts, `[parts, 3]`."""
    if isinstance(leaf, Box):
        low = np.where(np.isfinite(leaf.low), leaf.low, placeholder(leaf) - 1).ravel()
        high = np.where(np.isfinite(leaf.high), leaf.high, placeholder(leaf) + 1).ravel()
        return np.stack([low, (low + high) / 2, high], 1)
    counts, firsts = spaces.choices(leaf)
    return np.stack([firsts, firsts + (counts - 1) // 2, firsts + counts - 1], 1)
