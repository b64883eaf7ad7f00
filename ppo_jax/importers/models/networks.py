"""Describes another trainer's networks in torch's terms, and takes them out of a `state_dict`."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.importers.models import pickles


class Unrepresentable(UsageError):
    """Says in a clause what a network has that none of ours can compute exactly."""


class Linear(NamedTuple):
    weight: np.ndarray  # [outputs, inputs], and for a convolution [outputs, inputs, height, width]
    bias: np.ndarray

    def after(self, first: "Linear") -> "Linear":
        """Returns the one layer that does what the two do with no activation between them."""
        return Linear(self.weight @ first.weight, self.weight @ first.bias + self.bias)


class Lstm(NamedTuple):
    """Its gates are in torch's order, which is ours too."""

    from_input: Linear
    from_hidden: np.ndarray  # [4 * size, size]


class NatureCnn(NamedTuple):
    convolutions: list[Linear]
    dense: Linear


class Scaling(NamedTuple):
    """A leaf reaches the network as `(x - mean) / std`. If `samples` gave them, that is a normalizer."""

    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0
    samples: float | None = None


@dataclass
class Network:
    """An actor or a critic: its inputs side by side, perhaps an LSTM, and dense layers.

    Attributes:
        inputs: The env's leaves that it reads, in its order.
        orders: For a leaf that it flattens in another order than ours, our place of each of its values.
    """

    inputs: list[str]
    hidden: list[Linear]
    head: Linear
    lstm: Lstm | None = None
    cnns: dict[str, NatureCnn] = field(default_factory=dict)
    scalings: dict[str, Scaling] = field(default_factory=dict)
    orders: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class Model:
    """All that is imported.

    Attributes:
        actor: Its head gives the logits, or else the means in the env's units unless `network.squash` is set.
        critic: None if it is to start anew.
        log_std: In the units of the means. None keeps `network.log_std_init`.
        settings: Those that do not follow from the networks' shapes.
        returns: Where rewards are normalized: the count, mean and variance of returns, and the critic's unit.
    """

    actor: Network
    critic: Network | None
    log_std: np.ndarray | None
    settings: dict[str, Any]
    notes: list[str]
    returns: tuple[float, float, float, float] | None = None


class StateDict:
    """A network's tensors. Each is taken out as it is understood, so that none can be ignored."""

    def __init__(self, tensors: Mapping[str, object]) -> None:
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._left)

    def drop(self, *prefixes: str) -> None:
        self._left = {name: x for name, x in self._left.items() if not name.startswith(prefixes)}

    def take(self, name: str) -> np.ndarray:
        if name not in self._left:
            raise Unrepresentable(f"it has no {name}, so its network is not one of the library's own")
        array = pickles.as_array(self._left.pop(name)).astype(np.float64)
        if not np.isfinite(array).all():
            raise ValueError(f"its {name} has a NaN or an infinity")
        return array

    def linear(self, name: str, axes: int = 2) -> Linear:
        layer = Linear(self.take(f"{name}.weight"), self.take(f"{name}.bias"))
        if layer.weight.ndim != axes:
            raise Unrepresentable(
                f"its {name} is not a plain {'dense layer' if axes == 2 else 'convolution'}"
            )
        return layer

    def sequential(self, name: str, axes: int = 2) -> list[Linear]:
        """Takes the layers of an `nn.Sequential` that has an activation between each two."""
        places = itertools.takewhile(lambda i: f"{name}.{i}.weight" in self, itertools.count(0, 2))
        return [self.linear(f"{name}.{i}", axes) for i in places]

    def lstm(self, name: str) -> Lstm | None:
        if not self.has(f"{name}."):
            return None
        if f"{name}.weight_ih_l1" in self:
            raise Unrepresentable("its memory has several layers, and ours has one")
        from_hidden = self.take(f"{name}.weight_hh_l0")
        if len(from_hidden) != 4 * from_hidden.shape[1]:
            raise Unrepresentable(
                "its memory is torch's GRU, which has a bias inside the reset gate that ours lacks"
            )
        bias = np.zeros(len(from_hidden))
        if f"{name}.bias_ih_l0" in self:
            bias = self.take(f"{name}.bias_ih_l0") + self.take(f"{name}.bias_hh_l0")
        return Lstm(Linear(self.take(f"{name}.weight_ih_l0"), bias), from_hidden)

    def finish(self) -> None:
        if self._left:
            raise Unrepresentable(
                f"it has {next(iter(self._left))!s:.100}, for which our networks have no place"
            )
