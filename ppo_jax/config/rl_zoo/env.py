"""This module converts an RL Zoo entry's name, wrappers and env arguments to the `env` section."""

import re
from collections.abc import Collection
from typing import Any

from ppo_jax.config.rl_zoo.parse import Entry
from ppo_jax.config.values import format_value

_SHARED_ENTRIES = ("default", "atari")  # each serves many envs
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_ATARI_FRAMES = 4


def env_section(entry: Entry, name: str, built_in: Collection[str]) -> dict[str, Any]:
    """Returns the `env` section. `built_in` has the ids that also exist in JAX, where they run faster."""
    kwargs = entry.take("env_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise entry.error("env_kwargs", kwargs, "Give the arguments as a YAML mapping.")
    wrappers = _convert_wrappers(entry)
    env: dict[str, Any] = {}
    if name in _SHARED_ENTRIES:
        entry.notes.append(f"{format_value(name)} names no env: train with env.id=gymnasium:ID.")
    else:
        env["id"] = name if name in built_in and not kwargs and not wrappers else f"gymnasium:{name}"
    env["num_envs"] = entry.take_count("n_envs", 1)
    return env | {key: value for key, value in [("kwargs", kwargs), ("wrappers", wrappers)] if value}


def _convert_wrappers(entry: Entry) -> list[Any]:
    zoo_wrappers = entry.take("env_wrapper") or []
    frames = entry.take_count("frame_stack", 1)
    wrappers: list[Any] = []
    for item in zoo_wrappers if isinstance(zoo_wrappers, list) else [zoo_wrappers]:
        path, kwargs = _path_and_kwargs(entry, item)
        if path == _ATARI_WRAPPER:
            entry.note("env_wrapper", "AtariWrapper", "replaced by the preprocessing that Atari games get.")
            Entry(kwargs, "AtariWrapper.", entry.notes).finish({}, {})
            if frames != _ATARI_FRAMES:
                entry.note("frame_stack", frames, f"Atari's preprocessing stacks {_ATARI_FRAMES} frames.")
            frames = 1
            continue
        module, _, cls = path.rpartition(".")
        if module.partition(".")[0] in ("rl_zoo3", "stable_baselines3", "sb3_contrib"):
            entry.note("env_wrapper", path, "kept, so its package and torch must be installed.")
        wrappers.append({f"{module}:{cls}": kwargs} if kwargs else f"{module}:{cls}")
    if frames > 1:
        stacking = {"stack_size": frames, "padding_type": "zero"}  # as VecFrameStack pads
        wrappers.append({"gymnasium.wrappers:FrameStackObservation": stacking})
    return wrappers


def _path_and_kwargs(entry: Entry, item: Any) -> tuple[str, dict[str, Any]]:
    path, kwargs = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, None)
    if not (isinstance(path, str) and re.fullmatch(r"\w+(\.\w+)+", path) and isinstance(kwargs, dict | None)):
        raise entry.error(
            "env_wrapper", item, "Write package.module.Name, with any arguments indented below it."
        )
    return path, kwargs or {}
