"""Converts an RL Zoo entry's name, wrappers and env arguments to the `env` section."""

import importlib.util
import re
import warnings
from typing import Any

import gymnasium

from ppo_jax.config.values import format_value
from ppo_jax.envs.ids import BUILT_IN_IDS
from ppo_jax.importers.rl_zoo.parse import Entry
from ppo_jax.policy.actions import ActionLayout

_SHARED_ENTRIES = ("default", "atari")  # each serves many envs
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_ATARI_FRAMES = 4
_ATARI_HARMLESS = {"noop_max": 30, "frame_skip": 4, "screen_size": 84, "action_repeat_probability": 0}
_ATARI_REASONS = dict.fromkeys(
    ("noop_max", "frame_skip", "screen_size"),
    "To change it, name both AtariPreprocessing and FrameStackObservation in env.wrappers.",
) | {"action_repeat_probability": "Set env.kwargs.repeat_action_probability."}


def env_section(entry: Entry, name: str) -> tuple[dict[str, Any], bool]:
    """Returns the `env` section, and whether the entry clips rewards, which that section does not."""
    kwargs = entry.take("env_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise entry.error("env_kwargs", kwargs, "Give the arguments as a YAML mapping.")
    wrappers, clips_rewards = _convert_wrappers(entry)
    env: dict[str, Any] = {}
    if name in _SHARED_ENTRIES:
        entry.notes.append(f"{format_value(name)} names no env: train with env.id=gymnasium:ID.")
    elif (env_id := _current_id(entry, name)) in BUILT_IN_IDS and not kwargs and not wrappers:
        env["id"] = env_id  # it also exists in JAX, where it runs faster
        entry.notes.append(f"{env_id} is the JAX version. For Gymnasium's, set env.id=gymnasium:{env_id}.")
    else:
        env["id"] = f"gymnasium:{env_id}"
    env["num_envs"] = entry.take_count("n_envs", 1)
    env |= {key: value for key, value in [("kwargs", kwargs), ("wrappers", wrappers)] if value}
    return env, clips_rewards


def action_scales(env_id: str) -> list[float] | None:
    """Returns half the range of each continuous action, or None if the env cannot be made to find out.

    It makes only Gymnasium's own envs, and with no arguments, so that the file chooses no code to run.
    """
    spec = gymnasium.registry.get(env_id.removeprefix("gymnasium:"))
    if spec is None or not str(spec.entry_point).startswith("gymnasium.envs."):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # about newer versions of the env
            env = gymnasium.make(spec)
    except (ImportError, gymnasium.error.DependencyNotInstalled):
        return None
    env.close()
    return [float(scale) for scale in ActionLayout(env.action_space).scale]


def _current_id(entry: Entry, name: str) -> str:
    """Returns `name`, or the next version of that env if Gymnasium has retired this one."""
    # A retired id is either absent from the registry, or has a function that raises as its entry point.
    usable = [spec for spec in gymnasium.registry.values() if isinstance(spec.entry_point, str)]
    if ":" in name or any(spec.id == name for spec in usable):
        return name
    if versioned := re.fullmatch(r"(.+)-v([0-9]{1,9})", name):
        versions = [spec.version or 0 for spec in usable if spec.id.rpartition("-v")[0] == versioned[1]]
        if later := [version for version in versions if version > int(versioned[2])]:
            successor = f"{versioned[1]}-v{min(later)}"
            entry.notes.append(
                f"{name} is retired in Gymnasium {gymnasium.__version__}: replaced by {successor}, "
                "whose scores may differ."
            )
            return successor
    entry.notes.append(
        f"{format_value(name)} is not one of Gymnasium's own envs. If a package registers it, "
        "put that in env.id, as in gymnasium:package:ID."
    )
    return name


def _convert_wrappers(entry: Entry) -> tuple[list[Any], bool]:
    """Returns `env.wrappers`, and whether a wrapper that clips rewards was left out."""
    zoo_wrappers = entry.take("env_wrapper") or []
    frames = entry.take_count("frame_stack", 1)
    wrappers: list[Any] = []
    clips_rewards = False
    for item in zoo_wrappers if isinstance(zoo_wrappers, list) else [zoo_wrappers]:
        path, kwargs = _path_and_kwargs(entry, item)
        if path == _ATARI_WRAPPER:
            clips_rewards = _note_atari_differences(entry, kwargs, frames)
            frames = 1
            continue
        module, _, cls = path.rpartition(".")
        package = module.partition(".")[0]
        if package in ("rl_zoo", "rl_zoo3", "stable_baselines3", "sb3_contrib"):
            entry.note("env_wrapper", path, "kept, so its package and torch must be installed.")
        elif package == "gym" or (package == "gymnasium" and not _is_in_gymnasium(module, cls)):
            entry.note(
                "env_wrapper",
                cls,
                f"kept, but Gymnasium {gymnasium.__version__} does not have it under that path. "
                "Replace it by one from gymnasium.wrappers, whose arguments may differ.",
            )
        wrappers.append({f"{module}:{cls}": kwargs} if kwargs else f"{module}:{cls}")
    if frames > 1:
        stacking = {"stack_size": frames, "padding_type": "zero"}  # as VecFrameStack pads
        wrappers.append({"gymnasium.wrappers:FrameStackObservation": stacking})
    return wrappers, clips_rewards


def _note_atari_differences(entry: Entry, kwargs: dict[str, Any], frames: int) -> bool:
    """Notes what AtariWrapper does and our preprocessing does not. Returns whether it clips rewards."""
    entry.note(
        "env_wrapper",
        "AtariWrapper",
        "replaced by the preprocessing that Atari games get. That does not press FIRE at a reset, so in "
        "games such as Breakout the agent must learn to.",
    )
    options = Entry(dict(kwargs), "AtariWrapper.", entry.notes)
    if clips_rewards := options.take_flag("clip_reward", True):
        options.note(
            "clip_reward",
            True,
            "replaced by ppo.normalize_reward=true. Rewards are scaled and not clipped, so a large reward "
            "counts for more than a small one.",
        )
    if options.take_flag("terminal_on_life_loss", True):
        options.note("terminal_on_life_loss", True, "left out. An episode is a whole game, and not one life.")
    options.finish(_ATARI_HARMLESS, _ATARI_REASONS)
    if frames != _ATARI_FRAMES:
        entry.note("frame_stack", frames, f"Atari's preprocessing stacks {_ATARI_FRAMES} frames.")
    return clips_rewards


def _is_in_gymnasium(module: str, name: str) -> bool:
    """Returns whether a module of `gymnasium.wrappers` has `name`. It imports no module outside that."""
    if module == "gymnasium.wrappers":
        return name in gymnasium.wrappers.__all__
    is_submodule = module.rpartition(".")[0] == "gymnasium.wrappers"
    return is_submodule and bool(importlib.util.find_spec(module)) and name in gymnasium.wrappers.__all__


def _path_and_kwargs(entry: Entry, item: Any) -> tuple[str, dict[str, Any]]:
    path, kwargs = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, None)
    if not (isinstance(path, str) and re.fullmatch(r"\w+(\.\w+)+", path) and isinstance(kwargs, dict | None)):
        raise entry.error(
            "env_wrapper", item, "Write package.module.Name, with any arguments indented below it."
        )
    return path, kwargs or {}
