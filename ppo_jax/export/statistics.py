"""Writes and parses the statistics of training observations that a model carries.

`ppo_jax.diagnose` compares a deployment with them. They are reductions alone, since a model is made to be
given away: the observations themselves stay in the checkpoint. It does not import jax.
"""

import base64
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppo_jax.spaces import Arrays

MAX_FEATURES = 1024  # past this, an input is summarized as a whole, like an image
MAX_SAMPLED_FEATURES = 64  # the sample of transitions holds only the first ones
_MAX_SAMPLED_STEPS = 512
_MAX_SAMPLED_VALUES = 8192
_MAX_PROFILE = 256  # a longer axis gets no profile
_PER_FEATURE = ("mean", "std", "low", "high", "change", "whole", "normalizer_mean", "normalizer_std")


def as_table(obs: Mapping[str, np.ndarray], names: Collection[str]) -> np.ndarray:
    """Returns the named inputs flattened and concatenated, `[rows, features]`."""
    rows = len(next(iter(obs.values())))
    parts = [obs[name].reshape(rows, math.prod(obs[name].shape[1:])) for name in names]
    return np.concatenate([np.zeros((rows, 0)), *parts], 1)


def _finite_table(obs: Arrays, names: Collection[str]) -> np.ndarray:
    return np.nan_to_num(as_table(obs, names), posinf=0, neginf=0)


def axis_profile(images: np.ndarray, axis: int) -> np.ndarray:
    """Returns each image's mean over all its axes but one, `[rows, size of that axis]`."""
    leading, size = math.prod(images.shape[1 : axis + 1]), images.shape[axis + 1]
    blocks = images.reshape(len(images), leading, size, -1)
    return np.einsum("rbsa->rs", blocks, dtype=np.float64) / (leading * blocks.shape[3])


def describe(
    obs: Arrays,
    next_obs: Arrays,
    continued: np.ndarray,
    images: Collection[str],
    normalizer: Mapping[str, tuple[np.ndarray, np.ndarray]],
    lists: Collection[str] = (),
) -> dict[str, Any]:
    """Returns the metadata entry `statistics`, whose fields docs/onnx.md explains.

    Args:
        obs, next_obs: By input, `[rows, ...]`.
        continued: `[rows]`, whether the two belong to the same episode.
        images: The names of the inputs that are images.
        normalizer: The mean and the variance of each input that the model normalizes. They have size 1
            along an axis that shares them.
        lists: The names of the lists of objects. They are left out, since their slots mean nothing.
    """
    names, features_left = [], MAX_FEATURES
    for name, x in obs.items():
        if name not in (*images, *lists) and x[0].size <= features_left:
            names.append(name)
            features_left -= x[0].size
    before, after = _finite_table(obs, names), _finite_table(next_obs, names)
    changes = (after - before)[continued]
    abs_changes = np.sort(np.abs(changes), 0)
    columns = {
        "mean": before.mean(0),
        "std": before.std(0),
        "low": before.min(0),
        "high": before.max(0),
        "change": abs_changes[len(changes) * 99 // 100] if len(changes) else 0 * before[0],
        "whole": (before == np.rint(before)).all(0),
    }
    moments = [
        [np.broadcast_to(x, obs[name].shape[1:]).ravel() for x in normalizer.get(name, (0, 0))]
        for name in names
    ]
    mean, var = np.concatenate([np.zeros((2, 0)), *moments], 1)
    columns |= {"normalizer_mean": mean, "normalizer_std": np.sqrt(var)}
    return {
        "observations": len(before),
        "ends": round(1 - float(continued.mean()), 4),
        "inputs": names,
        **{key: _round_for_json(values) for key, values in columns.items()},
        "pooled": {name: _summarize_whole(x) for name, x in obs.items() if name not in (*names, *lists)},
    }


def _summarize_whole(images: np.ndarray) -> dict[str, Any]:
    """Returns the entry in `pooled` of an input `[rows, ...]` that has no statistics by feature."""
    if images.dtype.kind == "f":
        images = np.nan_to_num(images, posinf=0, neginf=0)
    sizes = images.shape[1:]
    profiles = [
        axis_profile(images, axis) if size <= _MAX_PROFILE else None for axis, size in enumerate(sizes)
    ]
    low, high = _round_for_json([images.min(), images.max()])
    return {
        "low": low,
        "high": high,
        "profiles": [None if x is None else _round_for_json(x.mean(0), 4) for x in profiles],
        "spreads": [
            None if x is None else _round_for_json([np.sqrt(x.var(0).mean())], 4)[0] for x in profiles
        ],
    }


def _round_for_json(values: Any, digits: int = 7) -> list[float]:
    return [float(f"{x:.{digits}g}") for x in np.nan_to_num(np.asarray(values, float)).tolist()]


def _std_or_one(std: np.ndarray) -> np.ndarray:
    return np.where(std > 0, std, 1.0)


@dataclass(frozen=True)
class Statistics:
    """The metadata entry `statistics`, parsed into arrays.

    The arrays are `[features]`, except for the sample of transitions: `before` and `after` are
    `[steps, sampled features]`, and have no steps until `with_transitions`. docs/onnx.md explains each field.
    """

    ends: float
    inputs: list[str]
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    change: np.ndarray
    whole: np.ndarray
    normalizer_mean: np.ndarray
    normalizer_std: np.ndarray
    before: np.ndarray
    after: np.ndarray
    pooled: dict[str, dict[str, Any]]

    @classmethod
    def parse(cls, text: str) -> "Statistics":
        data = json.loads(text)
        columns = {key: np.array(data[key], bool if key == "whole" else float) for key in _PER_FEATURE}
        centre = columns["mean"][:MAX_SAMPLED_FEATURES]
        scale = _std_or_one(columns["std"][:MAX_SAMPLED_FEATURES])
        values = np.frombuffer(base64.b64decode(data.get("steps", "")), "<f2")  # a model of 0.1.0 has some
        steps = values.reshape(len(values) // max(2 * len(scale), 1), 2, len(scale)) * scale
        before = centre + steps[:, 0]
        after = before + steps[:, 1]
        return cls(data["ends"], data["inputs"], **columns, before=before, after=after, pooled=data["pooled"])

    def with_transitions(self, obs: Arrays, next_obs: Arrays, continued: np.ndarray) -> "Statistics":
        """Returns them with an evenly spaced sample of the transitions that `describe` was given."""
        rows, width = np.flatnonzero(continued), self.before.shape[1]
        count = min(len(rows), _MAX_SAMPLED_STEPS, _MAX_SAMPLED_VALUES // max(width, 1))
        rows = rows[np.arange(count) * len(rows) // max(count, 1)]
        before, after = (_finite_table(x, self.inputs)[rows, :width] for x in (obs, next_obs))
        return replace(self, before=before, after=after)
