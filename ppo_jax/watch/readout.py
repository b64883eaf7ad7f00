"""Turns one agent's observations and its model's outputs into what the page shows."""

import base64
import collections
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from ppo_jax import spaces
from ppo_jax.spaces import Arrays, BehaviorSpec

TRACE_STEPS = 120
MAX_SHOWN = 16  # features in the traces, and branches or continuous actions


class Readout:
    """An agent's present outputs, and its observations of the last `TRACE_STEPS` steps.

    Args:
        names: The env's `action_names`, or None.

    Attributes:
        names: Of each discrete choice, and then of each continuous action.
        branch_keys: Each discrete branch's key in the action.
        note: Why the env's names are not used, if they do not fit.
    """

    def __init__(self, spec: BehaviorSpec, behavior: str, names: object = None) -> None:
        self._obs_leaves = spaces.leaves(spec.observation_space, "obs")
        leaves = spaces.leaves(spec.action_space, "action")
        self._boxes = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Box)}
        self._discrete = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, Box)}
        self._branch_sizes = spaces.branches(spec.action_space)
        self._trace: collections.deque[np.ndarray] = collections.deque(maxlen=TRACE_STEPS)
        self.branch_keys = [
            name.partition(".")[2] for name, leaf in self._discrete.items() for _ in spaces.choices(leaf)[0]
        ]
        self._outputs: Arrays = {}
        self.names, self.note = self._default_names(), ""
        if (names := of_behavior(names, behavior)) is None:
            return
        if isinstance(names, list | tuple) and len(names) == len(self.names):
            self.names = list(map(str, names))
        else:
            self.note = (
                f"The env's action_names are not used. Give a list of {len(self.names):,}: one for each "
                "discrete choice, and then one for each continuous action."
            )

    def _default_names(self) -> list[str]:
        """Returns each choice's own value, and then a name for each continuous action."""
        branches = [
            pair for leaf in self._discrete.values() for pair in zip(*spaces.choices(leaf), strict=True)
        ]
        choices = [str(value) for count, start in branches for value in range(start, start + count)]
        return choices + [
            name.removeprefix("action.") + (f" {i}" if box.low.size > 1 else "")
            for name, box in self._boxes.items()
            for i in range(box.low.size)
        ]

    def observe(self, obs: Arrays, agent: int) -> None:
        """Adds the agent's row of a batch of observations to the traces."""
        features = [np.ravel(obs[name][agent])[:MAX_SHOWN] for name in self._obs_leaves]
        self._trace.append(np.concatenate(features, dtype=float)[:MAX_SHOWN])

    def set_outputs(self, outputs: Arrays, agent: int) -> None:
        """Takes one agent's row of a model's outputs for the present observations."""
        self._outputs = {name: output[agent] for name, output in outputs.items()}

    def numbers(self) -> dict[str, object]:
        return {
            "value": rounded(self._outputs.get("value")),
            "branches": self._branches() if "action_probs" in self._outputs else [],
            "continuous": self._continuous() if "action_mean" in self._outputs else [],
        }

    def _branches(self) -> list[dict[str, object]]:
        """Returns each discrete branch's key in the action, its probabilities and names, and its choice."""
        choices = [
            np.ravel(self._outputs[name]) - spaces.choices(leaf)[1] for name, leaf in self._discrete.items()
        ]
        ends, probs = np.cumsum(self._branch_sizes).tolist(), self._outputs["action_probs"]
        return [
            {
                "key": key,
                "probs": rounded(probs[first:end]),
                "names": self.names[first:end],
                "chosen": choice,
            }
            for key, first, end, choice in zip(
                self.branch_keys, [0, *ends], ends[:MAX_SHOWN], np.concatenate(choices).tolist(), strict=False
            )
        ]

    def _continuous(self) -> list[dict[str, object]]:
        """Returns each continuous action's name, value, bounds and distribution."""
        columns = {
            "taken": np.concatenate([np.ravel(self._outputs[name]) for name in self._boxes]),
            "low": np.concatenate([box.low.ravel() for box in self._boxes.values()]),
            "high": np.concatenate([box.high.ravel() for box in self._boxes.values()]),
            "mean": self._outputs["action_mean"],
            "std": self._outputs["action_std"],
        }
        names = self.names[sum(self._branch_sizes) :][:MAX_SHOWN]
        return [
            {"name": name} | {key: rounded(x[i]) for key, x in columns.items()}
            for i, name in enumerate(names)
        ]

    def traces(self) -> dict[str, object]:
        """Returns the scene of an env that has no picture."""
        names = [
            f"{name}[{i}]" if leaf.shape else name
            for name, leaf in self._obs_leaves.items()
            for i in range(min(int(np.prod(leaf.shape or ())), MAX_SHOWN))
        ]
        traces = dict(zip(names, rounded(np.array(self._trace).T), strict=False))
        return {"traces": traces, "trace_steps": TRACE_STEPS}


def of_behavior(labels: object, behavior: str) -> object:
    """Returns one behavior's part of an env's `action_names` or `action_areas`."""
    return labels.get(behavior) if isinstance(labels, Mapping) else labels


def picture(image: Image.Image) -> dict[str, object]:
    """Returns the scene that shows an image."""
    image.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return {"picture": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}


def rounded(value: Any) -> Any:
    """Returns numbers with few digits, and as strict JSON: None where they are not finite."""
    if np.ndim(value):
        return [rounded(x) for x in value]
    return None if value is None or not np.isfinite(value) else float(f"{value:.6g}")
