"""Named arrays laid end to end as 32-bit words, so that one copy or one argument moves them all."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import DTypeLike

from ppo_jax import spaces
from ppo_jax.spaces import BehaviorSpec

Shapes = Mapping[str, tuple[tuple[int, ...], DTypeLike]]


class Field(NamedTuple):
    words: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout:
    """Dtypes take one byte or four. A layout that begins with another's fields has them in the same place."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = dict(shapes)
        self.fields: dict[str, Field] = {}
        self.size = 0
        for name, (shape, dtype) in shapes.items():
            words = -(-math.prod(shape) * np.dtype(dtype).itemsize // 4)
            self.fields[name] = Field(slice(self.size, self.size + words), shape, np.dtype(dtype))
            self.size += words

    def zeros(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, self.size), np.uint32)

    def views(self, words: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays in `[..., size]`, each `[..., *shape]`. Writing to them writes to `words`."""
        return {
            name: words[..., span].view(dtype)[..., : math.prod(shape)].reshape(*words.shape[:-1], *shape)
            for name, (span, shape, dtype) in self.fields.items()
        }


IDLE, RESET, STEP = range(3)  # the orders
SEEDS = 2**31  # every library takes a seed below this


def _leaves(space: Space, name: str, rows: int) -> dict[str, Any]:
    return {
        path: ((rows, *map(int, leaf.shape or ())), spaces.dtype_of(leaf))
        for path, leaf in spaces.leaves(space, name).items()
    }


class StepLayouts:
    """Of one step of `rows` envs.

    Attributes:
        report: What the step earned, whether it ended the episode, and what is seen after any reset.
        final: Where a truncated episode ended. Other rows keep what they held.
    """

    def __init__(self, spec: BehaviorSpec, rows: int) -> None:
        self.spec, self.rows = spec, rows
        obs = _leaves(spec.observation_space, "obs", rows)
        mask = {"mask": ((rows, sum(spaces.branches(spec.action_space))), bool)} if spec.masked else {}
        outcome = {"reward": np.float32, "terminated": bool, "truncated": bool}
        self.action = Layout(_leaves(spec.action_space, "action", rows))
        self.report = Layout(obs | mask | {name: ((rows,), dtype) for name, dtype in outcome.items()})
        self.final = Layout(obs)
        self.control = Layout(dict.fromkeys(("order", "seed", "lesson", "busy"), ((rows,), np.int32)))
        self.size = self.action.size + self.report.size + self.final.size + self.control.size


class SharedBuffers:
    """Views of one buffer. Each array leads with the envs' axis.

    Attributes:
        order: What each env does when its group next runs.
        seed: For a reset, and then that of the episode under way. An env that ends its episode moves
            its seed on by `stride`, and resets.
        lesson: For a reset, as in `WithOptions`.
        busy: At the first row of each group, the row that the group is working on.
    """

    def __init__(self, layouts: StepLayouts, stride: int, buffer: Any = None) -> None:
        self.layouts, self.stride = layouts, stride
        words = np.zeros(layouts.size, np.uint32) if buffer is None else np.frombuffer(buffer, np.uint32)
        ends = np.cumsum([layouts.action.size, layouts.report.size, layouts.final.size])
        self.action_words, self.report_words, self.final_words, control = np.split(words, ends)
        self.order, self.seed, self.lesson, self.busy = layouts.control.views(control).values()
        self.actions = layouts.action.views(self.action_words)
        self.final = layouts.final.views(self.final_words)
        report = layouts.report.views(self.report_words)
        self.obs, self.mask = {name: report[name] for name in self.final}, report.get("mask")
        self.reward = report["reward"]
        self.terminated, self.truncated = report["terminated"], report["truncated"]

    def next_seed(self, rows: Any) -> None:
        self.seed[rows] = (self.seed[rows].astype(np.int64) + self.stride) % SEEDS

    def allowed(self) -> np.ndarray:
        """For each env, whether its mask allows the action that is set."""
        if self.mask is None:
            return np.ones(len(self.order), bool)
        space = self.layouts.spec.action_space
        chosen = [
            self.actions[name].reshape(len(self.order), -1) - spaces.choices(leaf)[1]
            for name, leaf in spaces.leaves(space, "action").items()
            if not isinstance(leaf, Box)
        ]
        starts = np.cumsum([0, *spaces.branches(space)[:-1]])
        return np.logical_and.reduce(np.take_along_axis(self.mask, np.hstack(chosen) + starts, 1), 1)
