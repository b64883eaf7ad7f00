"""This module turns one agent's observations and its model's outputs into what the page shows."""

import base64
import collections
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from ppo_jax import spaces
from ppo_jax.spaces import BehaviorSpec

TRACE_STEPS = 120
MAX_SHOWN = 16  # features in the traces, and branches or continuous actions


class Readout:
    """A Readout holds an agent's latest outputs, and its observations of the last `TRACE_STEPS` steps."""

    def __init__(self, spec: BehaviorSpec) -> None:
        self._spec, self._obs_leaves = spec, spaces.leaves(spec.observation_space, "obs")
        self._trace: collections.deque[np.ndarray] = collections.deque(maxlen=TRACE_STEPS)
        self._outputs: dict[str, Any] = {}

    def add(self, obs: Mapping[str, Any], outputs: Mapping[str, Any], agent: int) -> None:
        """Takes one agent's row of a batch of observations, and of the outputs for them."""
        self._outputs = {name: output[agent] for name, output in outputs.items()}
        features = [np.ravel(obs[name][agent])[:MAX_SHOWN] for name in self._obs_leaves]
        self._trace.append(np.concatenate(features, dtype=float)[:MAX_SHOWN])

    def numbers(self) -> dict[str, Any]:
        return {
            "value": rounded(self._outputs.get("value")),
            "branches": self._branches() if "action_probs" in self._outputs else [],
            "continuous": self._continuous() if "action_mean" in self._outputs else [],
        }

    def _branches(self) -> list[dict[str, Any]]:
        """Returns each discrete branch's probabilities, and the index of its choice."""
        space = self._spec.action_space
        choices = [
            np.ravel(self._outputs[name]) - spaces.choices(leaf)[1]
            for name, leaf in spaces.leaves(space, "action").items()
            if not isinstance(leaf, Box)
        ]
        branch_probs = np.split(self._outputs["action_probs"], np.cumsum(spaces.branches(space))[:-1])
        pairs = zip(branch_probs[:MAX_SHOWN], np.concatenate(choices).tolist(), strict=False)
        return [{"probs": rounded(probs), "chosen": choice} for probs, choice in pairs]

    def _continuous(self) -> list[dict[str, Any]]:
        """Returns each continuous action's value, bounds and distribution."""
        leaves = spaces.leaves(self._spec.action_space, "action")
        boxes = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Box)}
        columns = {
            "taken": np.concatenate([np.ravel(self._outputs[name]) for name in boxes]),
            "low": np.concatenate([box.low.ravel() for box in boxes.values()]),
            "high": np.concatenate([box.high.ravel() for box in boxes.values()]),
            "mean": self._outputs["action_mean"],
            "std": self._outputs["action_std"],
        }
        shown = range(min(len(columns["taken"]), MAX_SHOWN))
        return [{key: rounded(column[i]) for key, column in columns.items()} for i in shown]

    def traces(self) -> dict[str, Any]:
        """Returns the scene of an env that has no picture."""
        names = [
            f"{name}[{i}]" if leaf.shape else name
            for name, leaf in self._obs_leaves.items()
            for i in range(min(int(np.prod(leaf.shape or ())), MAX_SHOWN))
        ]
        traces = dict(zip(names, rounded(np.array(self._trace).T), strict=False))
        return {"traces": traces, "trace_steps": TRACE_STEPS}


def picture(image: Image.Image) -> dict[str, Any]:
    """Returns the scene that shows an image."""
    image.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return {"picture": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}


def rounded(value: Any) -> Any:
    """Returns numbers with few digits, and as strict JSON: None where they are not finite."""
    if np.ndim(value):
        return [rounded(x) for x in value]
    return None if value is None or not np.isfinite(value) else float(f"{value:.6g}")
