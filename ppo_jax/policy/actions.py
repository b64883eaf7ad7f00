"""Converts between the policy's flat actions and the leaves of the env's action space."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.policy.distributions import Action

MAX_OUTPUTS = 2**20  # of the actor; each has a column of weights, and its own noise at every step

_MAX_SQUASHED = 0.99  # tanh never reaches a bound, so `from_env` takes an action there to be this far out


def _round_down(bounds: ArrayLike) -> np.ndarray:
    """Returns bounds rounded down to float32, since the nearest float32 may lie outside the space."""
    exact = np.array(bounds, np.float64)
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _check_size(leaves: Mapping[str, spaces.Leaf]) -> None:
    size = sum(
        math.prod(leaf.shape) if isinstance(leaf, Box) else int(spaces.choices(leaf)[0].sum())
        for leaf in leaves.values()
    )
    if size > MAX_OUTPUTS:
        raise UsageError(
            f"The action space has {size:,} choices and numbers, and the limit is {MAX_OUTPUTS:,}. Split a "
            "large choice into the smaller ones of a MultiDiscrete, or use a smaller space."
        )


class ActionLayout:
    """Says where each leaf of an action space lies in an `Action`.

    A branch is one discrete choice: a Discrete, or one element of a MultiDiscrete or MultiBinary.

    Args:
        squash: Whether continuous actions pass through tanh on their way to the env.

    Attributes:
        leaves: Those of the space, by name.
        branches: The number of choices in each branch.
        size: The number of continuous elements.
        centre, scale: `[size]`, which map -1 and 1 to an element's bounds. An element that lacks a bound is
            not rescaled, and is only shifted as far as it takes to start inside the other bound.
    """

    def __init__(self, space: Space, squash: bool = False) -> None:
        self._squash = squash
        self.leaves = spaces.leaves(space, "action")
        _check_size(self.leaves)
        boxes = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Box)}
        for name, box in boxes.items():
            if not np.issubdtype(box.dtype, np.floating):
                raise UsageError(f"{name} is a Box of {box.dtype}. For whole numbers, use MultiDiscrete.")
        self.branches = spaces.branches(space)
        self._low = -_round_down(-np.concatenate([[], *(box.low.ravel() for box in boxes.values())]))
        self._high = _round_down(np.concatenate([[], *(box.high.ravel() for box in boxes.values())]))
        self.size = len(self._low)
        if not self.head_size:
            raise UsageError("The action space is empty. For an env with nothing to choose, use Discrete(1).")
        bounded = (self._low > -spaces.NO_BOUND) & (self._high < spaces.NO_BOUND)
        if squash and not bounded.all():
            name = [name for name, box in boxes.items() for _ in box.low.flat][bounded.argmin()]
            raise UsageError(
                f"network.squash maps actions onto their bounds, but {name} has an element without both. "
                "Give its Box finite bounds, or leave network.squash out."
            )
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        unbounded_centre = np.minimum(np.maximum(0, self._low + 1), self._high - 1)
        self.centre, self.scale = np.where(bounded, (high + low) / 2, unbounded_centre), (high - low) / 2

    @property
    def head_size(self) -> int:
        """Returns the width of the actor's output: all the logits, and a mean for each continuous element."""
        return sum(self.branches) + self.size

    @property
    def bounds(self) -> np.ndarray:
        """Returns the lower and the upper bound of each continuous element, `[2, size]`."""
        return np.stack([self._low, self._high])

    @property
    def unit(self) -> np.ndarray:
        """Returns `scale` as a divisor: 1 for an element whose bounds are equal."""
        return np.where(self.scale > 0, self.scale, 1)

    def has_units_of(self, other: "ActionLayout") -> bool:
        """Returns whether a continuous action means the same to the env in both."""
        return np.array_equal([self.centre, self.scale], [other.centre, other.scale])

    def in_env_units(self, continuous: jax.Array) -> jax.Array:
        """Returns continuous actions `[batch, size]` scaled to their bounds, but not clipped or squashed."""
        return self.centre + self.scale * continuous

    def to_env(self, action: Action) -> dict[str, jax.Array]:
        """Returns a batch of actions as the env takes them: by leaf, and clipped to the space."""
        continuous = jnp.tanh(action.continuous) if self._squash else action.continuous
        return self.by_leaf(action.discrete, jnp.clip(self.in_env_units(continuous), self._low, self._high))

    def by_leaf(self, discrete: Any, continuous: Any) -> dict[str, Any]:
        """Cuts choices that count from 0, and continuous actions in the env's units, into the leaves."""
        leaves, next_continuous, next_discrete = {}, 0, 0
        for name, leaf in self.leaves.items():
            assert leaf.shape is not None
            width = math.prod(leaf.shape)
            if isinstance(leaf, Box):
                flat = continuous[:, next_continuous : next_continuous + width]
                next_continuous += width
            else:
                flat = discrete[:, next_discrete : next_discrete + width] + spaces.choices(leaf)[1]
                next_discrete += width
            leaves[name] = flat.reshape(flat.shape[0], *leaf.shape)
        return leaves

    def from_env(self, leaves: Mapping[str, np.ndarray]) -> Action:
        """Converts the env's actions `[rows, ...]` back to the policy's, in numpy. It undoes `to_env`."""
        rows = len(next(iter(leaves.values())))
        discrete, continuous = [np.zeros((rows, 0))], [np.zeros((rows, 0))]
        for name, leaf in self.leaves.items():
            flat = leaves[name].reshape(rows, -1)
            if isinstance(leaf, Box):
                continuous.append(flat)
            else:
                discrete.append(flat - spaces.choices(leaf)[1])
        clipped = np.clip(np.hstack(continuous), self._low, self._high)
        scaled: Any = ((clipped - self.centre) / self.unit).astype(np.float32)
        if self._squash:
            scaled = np.arctanh(np.clip(scaled, -_MAX_SQUASHED, _MAX_SQUASHED))
        return Action(np.hstack(discrete).astype(np.int32), scaled)  # type: ignore[arg-type]
