"""Flattens Gymnasium spaces to dicts of named leaves, and stores spaces as JSON.

A leaf is a space that is not a Dict or a Tuple. Inside the library an observation is `{"obs": array}` or
`{"obs.<key or index>": array, ...}`, and an action likewise. These are also the names in the ONNX model.
Nothing here imports jax.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ppo_jax.errors import UsageError

Leaf = Box | Discrete | MultiDiscrete | MultiBinary

Arrays = dict[str, np.ndarray]  # by name, such as the leaves of a space

AGENT = "agent"  # the one behavior of a single-agent env
NO_BOUND = 1e30  # envs write the largest float where they mean infinity


@dataclass(frozen=True)
class BehaviorSpec:
    """Holds all that a policy needs to know about the agents that it controls."""

    observation_space: Space
    action_space: Space
    masked: bool = False  # whether the env gives an action mask

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": to_json(self.observation_space),
            "action_space": to_json(self.action_space),
            "masked": self.masked,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "BehaviorSpec":
        return cls(from_json(data["observation_space"]), from_json(data["action_space"]), data["masked"])


def _children(space: Dict | Tuple) -> Iterator[tuple[Any, Space]]:
    return iter(space.spaces.items()) if isinstance(space, Dict) else enumerate(space.spaces)


def leaves(space: Space, name: str) -> dict[str, Leaf]:
    """Returns a space's leaves by dotted name, in the space's order. Raises for an unsupported space."""
    if isinstance(space, Discrete | MultiDiscrete):
        _check_int32(space, name)
    if isinstance(space, Leaf):
        return {name: space}
    if not isinstance(space, Dict | Tuple):
        raise UsageError(
            f"{name} is a {type(space).__name__} space, which is not supported. "
            "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    by_name: dict[str, Leaf] = {}
    for key, child in _children(space):
        for path, leaf in leaves(child, f"{name}.{key}").items():
            if path in by_name:
                raise UsageError(f"Two parts of the space are both called {path}. Rename one.")
            by_name[path] = leaf
    return by_name


def _check_int32(leaf: Discrete | MultiDiscrete, name: str) -> None:
    counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    for count, start in zip(np.ravel(counts).tolist(), np.ravel(leaf.start).tolist(), strict=True):
        if start < -(2**31) or max(count, start + count) >= 2**31:
            raise UsageError(
                f"{name} takes values from {start:,} to {start + count - 1:,}, which do not fit in 32 bits. "
                "Use smaller numbers, or a Box."
            )


def flatten(space: Space, value: Any, name: str) -> dict[str, Any]:
    """Returns a value of `space`, batched or not, as a flat dict with the keys of `leaves`."""
    if not isinstance(space, Dict | Tuple):
        return {name: value}
    return {
        path: leaf
        for key, child in _children(space)
        for path, leaf in flatten(child, value[key], f"{name}.{key}").items()
    }


def unflatten(space: Space, flat: Mapping[str, Any], name: str) -> Any:
    """Returns the nested value of `space` that `flatten` turned into `flat`."""
    if not isinstance(space, Dict | Tuple):
        return flat[name]
    parts = {key: unflatten(child, flat, f"{name}.{key}") for key, child in _children(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def short_text(space: Space) -> str:
    """Returns a space as Gymnasium prints it, but with few of its bounds, so that its shape is in view."""
    with np.printoptions(threshold=6, edgeitems=2, precision=4, linewidth=10**6):
        return f"{space!s:.400}"


def dtype_of(leaf: Leaf) -> np.dtype:
    """Returns the dtype that holds a leaf on the device. In the ONNX model int32 becomes int64."""
    if not isinstance(leaf, Box):
        return np.dtype(np.int32)
    return np.dtype(np.uint8 if leaf.dtype == np.uint8 else np.float32)


def in_space(leaf: Leaf, output: Any) -> Any:
    """Returns a model's action, which is float32 or int64, as a value that `leaf.contains`."""
    if not isinstance(leaf, Box):
        return output if output.dtype == leaf.dtype else output.astype(leaf.dtype)
    if output.dtype != leaf.dtype:  # a float64 bound may lie between two float32 values
        rounded = output if np.dtype(leaf.dtype).kind == "f" else np.rint(output)
        output = np.clip(rounded, leaf.low, leaf.high)
    return np.asarray(output, leaf.dtype)


def choices(leaf: Discrete | MultiDiscrete | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of choices and the first choice for each element of a leaf, both `[size]`."""
    if isinstance(leaf, MultiBinary):
        size = int(np.prod(leaf.shape))
        return np.full(size, 2, np.int32), np.zeros(size, np.int32)
    counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    return np.ravel(counts).astype(np.int32), np.ravel(leaf.start).astype(np.int32)


def branches(action_space: Space) -> tuple[int, ...]:
    """Returns the number of choices in each discrete branch. An action mask concatenates the branches."""
    discrete = [leaf for leaf in leaves(action_space, "action").values() if not isinstance(leaf, Box)]
    return tuple(count for leaf in discrete for count in choices(leaf)[0].tolist())


def choice_ranges(space: Space) -> list[tuple[int, int]]:
    """Returns the number of choices and the first choice, for each discrete element of a space."""
    discrete = [leaf for leaf in leaves(space, "value").values() if not isinstance(leaf, Box)]
    return [pair for leaf in discrete for pair in zip(*(x.tolist() for x in choices(leaf)), strict=True)]


def random_action(
    action_leaves: Mapping[str, Leaf], mask: Any, random: np.random.Generator
) -> dict[str, Any]:
    """Returns the leaves of one random action that `mask` allows. A Box uses its own generator."""
    action, offset = {}, 0
    for name, leaf in action_leaves.items():
        if isinstance(leaf, Box):
            action[name] = leaf.sample()
            continue
        chosen = []
        for count, start in zip(*choices(leaf), strict=True):
            allowed = count if mask is None else np.flatnonzero(mask[offset : offset + count])
            chosen.append(start + random.choice(allowed))
            offset += count
        action[name] = np.reshape(chosen, leaf.shape or ())
    return action


def to_json(space: Space) -> dict[str, Any]:
    """Returns a space as strict JSON. Infinite bounds become the strings "inf" and "-inf"."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(child)] for key, child in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(child) for child in space.spaces]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **_other_dtype(space)}
    if isinstance(space, MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            **_other_dtype(space),
        }
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    assert isinstance(space, Box)
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), "low": low, "high": high}


def _other_dtype(space: Discrete | MultiDiscrete) -> dict[str, str]:
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """Returns a bound's values in C order, or its one value if all elements agree."""
    values = bound.ravel()[:1] if len(np.unique(bound)) == 1 else bound.ravel()
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def from_json(data: Mapping[str, Any]) -> Space:
    """Returns the space that `to_json` described."""
    integers: dict[str, Any] = {"dtype": np.dtype(data["dtype"])} if "dtype" in data else {}
    match data["type"]:
        case "Dict":
            return Dict([(key, from_json(child)) for key, child in data["spaces"]])
        case "Tuple":
            return Tuple([from_json(child) for child in data["spaces"]])
        case "Discrete":
            return Discrete(data["n"], start=data["start"], **integers)
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], start=data["start"], **integers)
        case "MultiBinary":
            return MultiBinary(data["shape"][0] if len(data["shape"]) == 1 else data["shape"])
    dtype, shape = np.dtype(data["dtype"]), tuple(data["shape"])
    low, high = (np.resize(np.array(data[side], object).astype(dtype), shape) for side in ("low", "high"))
    return Box(low, high, shape, dtype.type)
