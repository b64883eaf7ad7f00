"""This module checks that an ONNX model's outputs match those of the jax policy."""

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import TrainingError

TOLERANCE = 1e-5

Outputs = Mapping[str, np.ndarray]


class WrongModel(TrainingError):
    """A WrongModel error says that onnxruntime and jax disagree."""


def gap(actual: np.ndarray, expected: np.ndarray, unit: float = 1.0) -> float:
    """Returns the largest error, relative to the output's magnitude or its `unit` where those exceed 1."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=max(unit, 1.0)))


def parity_error(
    actual: Outputs, expected: Outputs, space: Space, mask: np.ndarray | None, units: Mapping[str, float]
) -> float:
    """Returns the largest `gap` of any output. Raises `WrongModel` past the tolerance, or for a wrong action.

    Args:
        actual: The model's outputs, `[batch, ...]`.
        expected: The policy's. It has no sampled outputs, since the model draws its own noise.
        space: The action space.
        mask: bool `[batch, sum of branches]`, True where a choice is allowed.
        units: The natural scale of the outputs whose names start with each key.
    """
    worst = 0.0
    for name, values in expected.items():
        if np.issubdtype(values.dtype, np.floating):
            unit = next((unit for prefix, unit in units.items() if name.startswith(prefix)), 1.0)
            if not (error := gap(actual[name], values, unit)) <= TOLERANCE:  # NaN fails too
                raise WrongModel(f"its {name} is off by {error:.2g}, and {TOLERANCE:g} is allowed")
            worst = max(worst, error)
    _check_choices(actual, expected, space, mask)
    for name, leaf in spaces.leaves(space, "sampled_action").items():
        if isinstance(leaf, Box):
            with np.errstate(over="ignore"):
                low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
            if not ((low <= actual[name]) & (actual[name] <= high)).all():
                raise WrongModel(f"its {name} leaves the action space")
    return worst


def _check_choices(actual: Outputs, expected: Outputs, space: Space, mask: np.ndarray | None) -> None:
    """Checks that the discrete `action` is the most likely one, and that `sampled_action` is allowed."""
    if not (sizes := np.array(spaces.branches(space), int)).size:
        return
    starts = np.cumsum(sizes) - sizes

    def prob_columns(outputs: Outputs, name: str) -> np.ndarray:
        """Returns each choice's column in `action_probs`, `[batch, branches]`."""
        parts = [
            outputs[path].reshape(len(outputs[path]), -1) - spaces.choices(leaf)[1]
            for path, leaf in spaces.leaves(space, name).items()
            if not isinstance(leaf, Box)
        ]
        chosen = np.concatenate(parts, 1)
        if ((chosen < 0) | (chosen >= sizes)).any():
            raise WrongModel(f"its {name} leaves the action space")
        return chosen + starts

    probs = expected["action_probs"]
    model_probs, policy_probs = (
        np.take_along_axis(probs, prob_columns(x, "action"), 1) for x in (actual, expected)
    )
    if (policy_probs - model_probs > 2 * TOLERANCE).any():  # closer than this, two choices are tied
        raise WrongModel("its action is not the policy's most likely one")
    sampled = prob_columns(actual, "sampled_action")
    if mask is not None:
        has_choice = np.logical_or.reduceat(mask, starts, axis=1)
        if (has_choice & ~np.take_along_axis(mask, sampled, 1)).any():
            raise WrongModel("its sampled_action is masked")
