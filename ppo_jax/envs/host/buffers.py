"""This module lays out the arrays of a step end to end, as 32-bit words, so that one copy moves them all."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import DTypeLike

from ppo_jax import spaces
from ppo_jax.spaces import BehaviorSpec

Shapes = Mapping[str, tuple[tuple[int, ...], DTypeLike]]

_ALIGNMENT = 64  # bytes


class Field(NamedTuple):
    """A Field is the place of one array in a `Layout`."""

    words: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout:
    """A Layout places named arrays in a vector of `size` words. Each dtype takes one byte or four.

    A layout that begins with another's fields has them in the same place.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = dict(shapes)
        self.fields: dict[str, Field] = {}
        self.size = 0
        for name, (shape, dtype) in shapes.items():
            words = math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 4)
            self.fields[name] = Field(slice(self.size, self.size + words), shape, np.dtype(dtype))
            self.size += words

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, self.size), np.uint32)

    def views(self, words: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the arrays in `[..., size]`, each `[..., *shape]`. Writing to them writes to `words`."""
        return {
            name: words[..., span].view(dtype)[..., : math.prod(shape)].reshape(*words.shape[:-1], *shape)
            for name, (span, shape, dtype) in self.fields.items()
        }


class StepLayouts:
    """StepLayouts holds the three layouts of one step of `num_envs` envs. See `StepBuffers` for the arrays.

    Attributes:
        action: The actions.
        report: `obs`, `mask`, `reward`, `terminated` and `truncated`.
        final: `final_obs`.
        size: The words of all three.
    """

    def __init__(self, spec: BehaviorSpec, num_envs: int) -> None:
        self.spec, self.num_envs = spec, num_envs
        obs = _batched_shapes(spec.observation_space, "obs", num_envs)
        mask = {"mask": ((num_envs, sum(spaces.branches(spec.action_space))), bool)} if spec.masked else {}
        outcome = {"reward": np.float32, "terminated": bool, "truncated": bool}
        self.action = Layout(_batched_shapes(spec.action_space, "action", num_envs))
        self.report = Layout(
            {**obs, **mask, **{name: ((num_envs,), dtype) for name, dtype in outcome.items()}}
        )
        self.final = Layout(obs)
        self.size = self.action.size + self.report.size + self.final.size


class StepBuffers:
    """StepBuffers holds what passes between a `HostVectorEnv` and its caller in one step.

    Every array leads with the env axis, and is written in place. Observations and actions are dicts of
    leaves, as in `spaces.flatten`.

    Attributes:
        actions: What the next step applies.
        obs, mask: What each env shows after any reset. `mask` is bool `[envs, choices]`, or None.
        reward, terminated, truncated: The outcome of the last step. No env is both terminated and
            truncated, and `reset` and `restart` set all three to 0.
        final_obs: The last observation of an episode that was truncated. Other rows mean nothing.
        action_words, report_words, final_words: The same memory, as the words of `layouts`.
    """

    def __init__(self, layouts: StepLayouts, words: np.ndarray | None = None) -> None:
        self.layouts = layouts
        words = np.zeros(layouts.size, np.uint32) if words is None else words
        ends = np.cumsum([layouts.action.size, layouts.report.size])
        self.action_words, self.report_words, self.final_words = np.split(words, ends)
        self.actions = layouts.action.views(self.action_words)
        self.final_obs = layouts.final.views(self.final_words)
        report = layouts.report.views(self.report_words)
        self.obs, self.mask = {name: report[name] for name in self.final_obs}, report.get("mask")
        self.reward = report["reward"]
        self.terminated, self.truncated = report["terminated"], report["truncated"]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns zeros at an address from which XLA reads on a CPU without making a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _batched_shapes(space: Space, name: str, num_envs: int) -> Shapes:
    return {
        path: ((num_envs, *map(int, leaf.shape or ())), spaces.dtype_of(leaf))
        for path, leaf in spaces.leaves(space, name).items()
    }
