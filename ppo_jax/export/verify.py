"""Whether a model's outputs are the policy's."""

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import TrainingError

TOLERANCE = 1e-5

Outputs = Mapping[str, np.ndarray]


class WrongModel(TrainingError):
    """onnxruntime and jax disagree."""


def gap(found: np.ndarray, expected: np.ndarray, unit: float = 1.0) -> float:
    """The largest error, relative to the output's magnitude or its `unit` where those exceed 1."""
    if found.shape != expected.shape:
        return np.inf
    return float(np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=max(unit, 1.0)))


def parity_error(
    found: Outputs, expected: Outputs, space: Space, mask: np.ndarray | None, units: Mapping[str, float]
) -> float:
    """The largest `gap` of any output. Raises `WrongModel` past the tolerance, or for a wrong choice.

    Args:
        expected: Has no sampled outputs, since the model draws its own noise.
        units: The natural size of the outputs whose names start with each key.
    """
    worst = 0.0
    for name, values in expected.items():
        if np.issubdtype(values.dtype, np.floating):
            unit = next((unit for start, unit in units.items() if name.startswith(start)), 1.0)
            if not (error := gap(found[name], values, unit)) <= TOLERANCE:  # NaN fails too
                raise WrongModel(f"its {name} is off by {error:.2g}, and {TOLERANCE:g} is allowed")
            worst = max(worst, error)
    _check_choices(found, expected, space, mask)
    for name, leaf in spaces.leaves(space, "sampled_action").items():
        if isinstance(leaf, Box):
            with np.errstate(over="ignore"):
                low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
            if not ((low <= found[name]) & (found[name] <= high)).all():
                raise WrongModel(f"its {name} leaves the action space")
    return worst


def _check_choices(found: Outputs, expected: Outputs, space: Space, mask: np.ndarray | None) -> None:
    if not (sizes := np.array(spaces.branches(space), int)).size:
        return
    starts = np.cumsum(sizes) - sizes

    def columns(outputs: Outputs, name: str) -> np.ndarray:
        """`[batch, branches]`: where each choice lies among all the branches' probabilities."""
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
    theirs, ours = (np.take_along_axis(probs, columns(x, "action"), 1) for x in (found, expected))
    if (ours - theirs > 2 * TOLERANCE).any():  # closer than this, two choices are tied
        raise WrongModel("its action is not the policy's most likely one")
    sampled = columns(found, "sampled_action")
    if mask is not None:
        has_choice = np.logical_or.reduceat(mask, starts, axis=1)
        if (has_choice & ~np.take_along_axis(mask, sampled, 1)).any():
            raise WrongModel("its sampled_action is masked")
