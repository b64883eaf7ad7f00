"""Checks that an ONNX model's outputs match those of the jax policy."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import TrainingError

TOLERANCE = 1e-5

Outputs = Mapping[str, np.ndarray]


class WrongModel(TrainingError):
    """Says that onnxruntime and jax disagree."""


def gap(actual: np.ndarray, expected: np.ndarray, unit: float = 1.0) -> float:
    """Returns the largest error, relative to the output's magnitude or its `unit` where those exceed 1."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max(initial=0) / _magnitude(expected, unit))


def _magnitude(expected: np.ndarray, unit: float) -> np.floating:
    return np.abs(expected).max(initial=max(unit, 1.0))


def float_units(outputs: Outputs, units: Mapping[str, float]) -> dict[str, float]:
    """Returns the unit of each float output, given the units of those whose names start with each key."""
    return {
        name: next((unit for prefix, unit in units.items() if name.startswith(prefix)), 1.0)
        for name, values in outputs.items()
        if np.issubdtype(values.dtype, np.floating)
    }


def parity_error(
    actual: Outputs,
    expected: Outputs,
    space: Space,
    mask: np.ndarray | None,
    units: Mapping[str, float],
    rounded: Iterable[Outputs] = (),
) -> float:
    """Returns the largest `gap` of any output. Raises `WrongModel` past the tolerance, or for a wrong action.

    Args:
        actual: The model's outputs, `[batch, ...]`.
        expected: The policy's. It has no sampled outputs, since the model draws its own noise.
        space: The action space.
        mask: bool `[batch, sum of branches]`, True where a choice is allowed.
        units: The natural scale of the outputs whose names start with each key.
        rounded: The policy's outputs under other rounding errors, from `rounding.rounded_outputs`. Each
            element may be off by as much more as they are. They are read only until the model passes.
    """
    unit_of = float_units(expected, units)
    gaps = {name: gap(actual[name], expected[name], unit) for name, unit in unit_of.items()}
    for name, error in gaps.items():
        if not np.isfinite(error):
            raise WrongModel(f"its {name} is off by {error}, and {TOLERANCE:g} is allowed")
    _check_actions_allowed(actual, space, mask)
    rounding = {name: np.zeros_like(expected[name]) for name in gaps}
    for sample in itertools.chain([expected], rounded):
        for name, largest in rounding.items():
            moved = np.abs(sample[name] - expected[name])
            rounding[name] = np.maximum(largest, np.where(np.isfinite(moved), moved, 0))
        mismatch = _float_mismatch(actual, expected, unit_of, rounding)
        if not (mismatch := mismatch or _choice_mismatch(actual, expected, space, rounding)):
            return max(gaps.values(), default=0.0)
    raise WrongModel(mismatch)


def _float_mismatch(
    actual: Outputs, expected: Outputs, unit_of: Mapping[str, float], rounding: Outputs
) -> str | None:
    """Describes the first float output that is off by more than the tolerance and its rounding, if any."""
    for name, unit in unit_of.items():
        magnitude = _magnitude(expected[name], unit)
        errors, excused = np.abs(actual[name] - expected[name]) / magnitude, rounding[name] / magnitude
        if float((errors - excused).max(initial=0)) > TOLERANCE:
            worst = (errors - excused).argmax()
            allowed = TOLERANCE + excused.flat[worst]
            return f"its {name} is off by {errors.flat[worst]:.2g}, and {allowed:.2g} is allowed"
    return None


def _choice_mismatch(actual: Outputs, expected: Outputs, space: Space, rounding: Outputs) -> str | None:
    """Says so if the discrete `action` is neither the policy's most likely one nor tied with it."""
    if not spaces.branches(space):
        return None
    probs, slack = expected["action_probs"], TOLERANCE + rounding["action_probs"]
    model_at_most = np.take_along_axis(probs + slack, _prob_columns(actual, "action", space), 1)
    policy_at_least = np.take_along_axis(probs - slack, _prob_columns(expected, "action", space), 1)
    is_wrong = (policy_at_least > model_at_most).any()
    return "its action is not the policy's most likely one" if is_wrong else None


def _check_actions_allowed(actual: Outputs, space: Space, mask: np.ndarray | None) -> None:
    """Raises `WrongModel` for an action that leaves the space or is masked, which no rounding excuses."""
    has_sampled = any(name.startswith("sampled_") for name in actual)  # a deterministic model has not
    for name in ("action", "sampled_action") if has_sampled else ("action",):
        for path, leaf in spaces.leaves(space, name).items():
            if isinstance(leaf, Box):
                with np.errstate(over="ignore"):
                    low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
                if not ((low <= actual[path]) & (actual[path] <= high)).all():
                    raise WrongModel(f"its {path} leaves the action space")
        if sizes := spaces.branches(space):
            columns = _prob_columns(actual, name, space)
            if mask is not None:
                has_choice = np.logical_or.reduceat(mask, np.cumsum(sizes) - sizes, axis=1)
                if (has_choice & ~np.take_along_axis(mask, columns, 1)).any():
                    raise WrongModel(f"its {name} is masked")


def _prob_columns(outputs: Outputs, name: str, space: Space) -> np.ndarray:
    """Returns the column in `action_probs` of each discrete choice of an action, `[batch, branches]`."""
    sizes = np.array(spaces.branches(space), int)
    parts = [
        outputs[path].reshape(len(outputs[path]), -1) - spaces.choices(leaf)[1]
        for path, leaf in spaces.leaves(space, name).items()
        if not isinstance(leaf, Box)
    ]
    chosen = np.concatenate(parts, 1)
    if ((chosen < 0) | (chosen >= sizes)).any():
        raise WrongModel(f"its {name} leaves the action space")
    return chosen + np.cumsum(sizes) - sizes
