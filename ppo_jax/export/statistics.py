"""What a model remembers of its training observations, for `ppo_jax.diagnose`. No jax.

It is made at every export, so it only reduces and samples. All fitting is left to the reader.
"""

import base64
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_FEATURES = 1024  # past this, an input is summed up as a whole, like an image
MAX_SAMPLED_FEATURES = 64
_MAX_SAMPLED_STEPS = 512
_MAX_SAMPLED_VALUES = 8192
_MAX_PROFILE = 256
_PER_FEATURE = ("mean", "std", "low", "high", "change", "whole", "normalizer_mean", "normalizer_std")

Arrays = Mapping[str, np.ndarray]


def as_table(obs: Arrays, names: Collection[str]) -> np.ndarray:
    """`[rows, features]`: the elements of these inputs, end to end."""
    rows = len(next(iter(obs.values())))
    parts = [obs[name].reshape(rows, math.prod(obs[name].shape[1:])) for name in names]
    return np.concatenate([np.zeros((rows, 0)), *parts], 1)


def axis_profile(images: np.ndarray, axis: int) -> np.ndarray:
    """`[rows, size of the axis]`: each image's mean over its other axes."""
    before, size = math.prod(images.shape[1 : axis + 1]), images.shape[axis + 1]
    blocks = images.reshape(len(images), before, size, -1)
    return np.einsum("rbsa->rs", blocks, dtype=np.float64) / (before * blocks.shape[3])


def describe(
    obs: Arrays,
    next_obs: Arrays,
    continued: np.ndarray,
    images: Collection[str],
    normalizer: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, Any]:
    """The metadata entry `statistics`, which docs/onnx.md explains.

    Args:
        obs, next_obs: By input, `[rows, ...]`.
        continued: `[rows]`, whether the two are of one episode.
        normalizer: The mean and the variance of each input that the model normalizes.
    """
    names, room = [], MAX_FEATURES
    for name, x in obs.items():
        if name not in images and x[0].size <= room:
            names.append(name)
            room -= x[0].size
    now, then = (np.nan_to_num(as_table(x, names), posinf=0, neginf=0) for x in (obs, next_obs))
    changes = (then - now)[continued]
    columns = {
        "mean": now.mean(0),
        "std": now.std(0),
        "low": now.min(0),
        "high": now.max(0),
        "change": np.sort(np.abs(changes), 0)[len(changes) * 99 // 100] if len(changes) else 0 * now[0],
        "whole": (now == np.rint(now)).all(0),
    }
    moments = {name: normalizer.get(name, np.zeros((2, obs[name][0].size))) for name in names}
    mean, var = (np.concatenate([[], *(np.ravel(pair[i]) for pair in moments.values())]) for i in (0, 1))
    columns |= {"normalizer_mean": mean, "normalizer_std": np.sqrt(var)}
    lists = {key: _numbers(values) for key, values in columns.items()}

    width = min(now.shape[1], MAX_SAMPLED_FEATURES)
    count = min(len(changes), _MAX_SAMPLED_STEPS, _MAX_SAMPLED_VALUES // max(width, 1))
    picked = np.arange(count) * len(changes) // max(count, 1)
    centre, unit = np.array(lists["mean"][:width]), _unit(np.array(lists["std"][:width]))
    steps = np.stack([now[continued][picked, :width] - centre, changes[picked, :width]], 1) / unit
    return {
        "observations": len(now),
        "ends": round(1 - float(continued.mean()), 4),
        "inputs": names,
        **lists,
        "steps": base64.b64encode(steps.clip(-6e4, 6e4).astype("<f2").tobytes()).decode(),
        "pooled": {name: _pooled(x) for name, x in obs.items() if name not in names},
    }


def _pooled(images: np.ndarray) -> dict[str, Any]:
    if images.dtype.kind == "f":
        images = np.nan_to_num(images, posinf=0, neginf=0)
    sizes = images.shape[1:]
    profiles = [
        axis_profile(images, axis) if size <= _MAX_PROFILE else None for axis, size in enumerate(sizes)
    ]
    low, high = _numbers([images.min(), images.max()])
    return {
        "low": low,
        "high": high,
        "profiles": [None if x is None else _numbers(x.mean(0), 4) for x in profiles],
        "spreads": [None if x is None else _numbers([np.sqrt(x.var(0).mean())], 4)[0] for x in profiles],
    }


def _numbers(values: Any, digits: int = 7) -> list[float]:
    return [float(f"{x:.{digits}g}") for x in np.nan_to_num(np.asarray(values, float)).tolist()]


def _unit(std: np.ndarray) -> np.ndarray:
    return np.where(std > 0, std, 1.0)


@dataclass(frozen=True)
class Statistics:
    """The entry as arrays: `[features]`, but `before` and `after`, which are `[steps, sampled features]`."""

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
        centre, unit = columns["mean"][:MAX_SAMPLED_FEATURES], _unit(columns["std"][:MAX_SAMPLED_FEATURES])
        values = np.frombuffer(base64.b64decode(data["steps"]), "<f2")
        steps = values.reshape(len(values) // max(2 * len(unit), 1), 2, len(unit)) * unit
        before = centre + steps[:, 0]
        after = before + steps[:, 1]
        return cls(data["ends"], data["inputs"], **columns, before=before, after=after, pooled=data["pooled"])
