"""Translates between the JSON of a Godot game's agents and arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from ppo_jax import spaces
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.unity_package import PixelOrder
from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays, BehaviorSpec

MAX_VALUES = 2**24  # under one key of an observation or an action

_MIN_CAMERA_SIDE = 36  # the plugin's cameras assert it


class GodotBehavior:
    """Holds the spaces of agents that share a policy. Their Dicts keep the game's order.

    An observation with the one key `obs` is a plain Box.

    Args:
        pixel_order: That of the images which are declared channels first. By default, a camera's.

    Attributes:
        colour_images: The keys that are declared as RGB or RGBA, channels first.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, pixel_order: PixelOrder | None = None
    ) -> None:
        try:
            self._observed = {key: _observation_leaf(key, entry) for key, entry in observation_space.items()}
            self._actions = {key: _action_leaf(entry) for key, entry in action_space.items()}
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            self._actions = {}
        if not (self._actions and self._observed):
            raise EnvApiError(
                f"described its spaces as {observation_space!r:.200} and {action_space!r:.200}. Each needs "
                f"a key with a `size` from 1 to {MAX_VALUES:,}, and an action's `action_type` is continuous "
                "or discrete"
            )
        images = {
            key: leaf.shape
            for key, leaf in self._observed.items()
            if isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3
        }
        self.colour_images = [key for key, shape in images.items() if shape[0] in (3, 4)]
        for key in () if pixel_order else self.colour_images:
            if min(images[key][1:]) < _MIN_CAMERA_SIDE:
                raise UsageError(
                    f"The game's image {key!r:.80} of shape {images[key]} is not from the plugin's camera, "
                    "so the order of its bytes is unknown. Set env.kwargs.pixel_order=interleaved if they "
                    "are those of Image.get_data(), or =planar if they follow that shape."
                )
        self._interleaved = () if pixel_order == "planar" else self.colour_images
        is_plain = list(self._observed) == ["obs"]
        observed = self._observed["obs"] if is_plain else Dict(list(self._observed.items()))
        self.spec = BehaviorSpec(observed, Dict(list(self._actions.items())))
        self._leaves = spaces.leaves(observed, "obs")

    def observations(self, agents: Sequence[Mapping[str, Any]]) -> Arrays:
        batch = {}
        for name, (key, leaf) in zip(self._leaves, self._observed.items(), strict=True):
            try:
                values = [agent[key] for agent in agents]
                if leaf.dtype == np.uint8:
                    batch[name] = np.stack([self._image(key, x) for x in values])
                else:
                    batch[name] = np.array(values, np.float64)
            except (KeyError, TypeError, ValueError, OverflowError):
                raise EnvApiError(
                    f"sent an observation whose {key!r} is not numbers of the shape {leaf.shape}"
                ) from None
        return batch

    def _image(self, key: str, digits: str) -> np.ndarray:
        values, shape = np.frombuffer(bytes.fromhex(digits), np.uint8), self._observed[key].shape or ()
        if key in self._interleaved:
            return np.moveaxis(values.reshape(*shape[1:], shape[0]), 2, 0)
        return values.reshape(shape)

    def action_dicts(self, actions: Arrays) -> list[dict[str, Any]]:
        columns = [actions[f"action.{key}"].tolist() for key in self._actions]
        return [dict(zip(self._actions, values, strict=True)) for values in zip(*columns, strict=True)]


def _sizes(written: Any) -> tuple[int, ...]:
    sizes = tuple(written) if isinstance(written, list) else (written,)
    if any(size != int(size) or size < 1 for size in sizes) or math.prod(sizes) > MAX_VALUES:
        raise ValueError(written)
    return tuple(map(int, sizes))


def _observation_leaf(key: str, entry: Mapping[str, Any]) -> Box | Discrete:
    sizes = _sizes(entry["size"])
    if entry.get("space") == "discrete":
        return Discrete(math.prod(sizes))
    return Box(0, 255, sizes, np.uint8) if "2d" in key else Box(-np.inf, np.inf, sizes, np.float32)


def _action_leaf(entry: Mapping[str, Any]) -> Box | Discrete:
    (size,) = _sizes(entry["size"])
    is_discrete = {"discrete": True, "continuous": False}[entry["action_type"]]
    return Discrete(size) if is_discrete else Box(-1, 1, (size,), np.float32)
