"""Decides whether two commands mean the same run, and which settings a run may change."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ppo_jax.config.load import CODE_SETTINGS, GAME_PATH, validate_config, with_absolute_paths
from ppo_jax.config.resolve import AUTOMATIC
from ppo_jax.config.schema import Config, yielding_minibatches
from ppo_jax.config.values import dotted, merged
from ppo_jax.errors import UsageError
from ppo_jax.utils import imports

# These do not affect what is learned.
_FREE_TO_CHANGE = (
    "checkpoint",
    "export",
    "logging",
    "devices",
    "kernels",
    "env.workers",
    "env.timeout_seconds",
    "env.max_fault_rate",
)

# These say what is to be learned, or what an evaluation measures. The others say how.
_TASK = (
    *("env", "curriculum", "rewards", "losses", "eval.params", "eval.behavior"),
    *("self_play.behavior", "self_play.sides", "self_play.best_by_pool"),
)
_NOT_THE_TASK = ("env.num_envs", "env.kwargs.port", "env.kwargs.graphics")

_BATCH_SIZES = ("env.num_envs", "ppo.rollout_steps", "ppo.minibatches", "ppo.minibatch_size")


def _is_free_to_change(key: str) -> bool:
    return _is_within(key, _FREE_TO_CHANGE)


def is_part_of_the_task(key: str) -> bool:
    """Returns whether scores from before and after a change of this setting cannot be compared."""
    return _is_within(key, _TASK) and not _is_within(key, _NOT_THE_TASK + _FREE_TO_CHANGE)


def _is_within(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def task_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns, by dotted key, those settings that are part of the task and are in use."""
    return {
        key: _comparable(key, value)
        for key, value in dotted(settings).items()
        if is_part_of_the_task(key) and value not in (None, [], {})
    }


def _comparable(key: str, value: Any) -> Any:
    """Returns the value to compare. A user's file may move, and its content is compared elsewhere."""
    if (
        key.endswith(CODE_SETTINGS)
        and not key.startswith(("env.kwargs", "env.params"))
        and isinstance(value, str)
        and ".py:" in value
    ):
        return PureWindowsPath(value).name  # which splits at either slash
    if key == "env.id" and (game := re.fullmatch(GAME_PATH, str(value))):
        return f"{game[1]}:{PureWindowsPath(game[2]).name}"
    if key.endswith(("imitation.demos", "rewards.gail.demos")) and value:
        return [PureWindowsPath(path).name for path in ([value] if isinstance(value, str) else value)]
    if key.endswith((".init_from", "distill.teacher")) and isinstance(value, str):
        return checkpoint_name(value)
    if key == "env.wrappers" and isinstance(value, list):
        return [
            {imports.without_directory(name): x for name, x in entry.items()}
            if isinstance(entry, dict)
            else imports.without_directory(str(entry))
            for entry in value
        ]
    return value


def checkpoint_name(place: str | Path) -> tuple[str, ...]:
    """Returns the end of a path that names a run, or a checkpoint and its run."""
    parts = PureWindowsPath(place).parts
    return parts[-3:] if parts[-2:-1] == ("checkpoints",) else parts[-1:]


def _without(settings: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings without the dotted `keys`."""
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in settings.items()
        if f"{prefix}{name}" not in keys
    }


def explicit_settings(config: Config, with_preset: bool = False) -> dict[str, Any]:
    """Returns the settings that the user set explicitly, as nested dicts.

    A preset's values are left out unless `with_preset` is set, since an upgrade may change them.
    """
    settings = config.model_dump(exclude_unset=True)
    chosen_later = (*AUTOMATIC, "env.id", "grow")
    unset = {key for key, value in dotted(settings).items() if value is None and key in chosen_later}
    preset = config._origin.preset if config._origin and not with_preset else None
    return _without(settings, {*unset, *(preset or ())})


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns the config with `settings` set too, validated again, which `model_copy` is not."""
    result = validate_config(merged(config.model_dump(exclude_unset=True, warnings=False), settings))
    result._origin = config._origin
    return result


def anchored(config: Config) -> Config:
    """Returns the config with the user's files named so that a process in another directory finds them."""
    explicit = config.model_dump(exclude_unset=True)
    if script := imports.script_path():
        for section in (explicit, *explicit.get("behaviors", {}).values()):
            network = section.get("network", {})
            for key in (
                key for key in ("encoder", "module") if str(network.get(key)).startswith("__main__:")
            ):
                network[key] = f"{script}:{network[key].partition(':')[2]}"
    return with_settings(config, with_absolute_paths(explicit, Path.cwd()))


def preset_of(config: Config) -> str | None:
    """Returns the name of the preset that the config was loaded from, if any."""
    return config._origin.name if config._origin and config._origin.preset is not None else None


def digest(config: Config, **extra: str | None) -> str:
    """Returns a short hash of `extra`, the preset's name, and the user's settings that affect learning.

    Defaults and a preset's values are not hashed, so that an upgrade leaves the hash as it is.
    """
    explicit = dotted(explicit_settings(config))
    settings = {
        key: _comparable(key, value) for key, value in explicit.items() if not _is_free_to_change(key)
    }
    extra_parts = {key: value for key, value in (extra | {"preset": preset_of(config)}).items() if value}
    return hashlib.sha256(json.dumps([settings, extra_parts], sort_keys=True).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Change:
    """A setting whose value differs between a stored run and a new command."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_format_value(self.old)} -> {_format_value(self.new)}"


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def continue_config(stored: Config, config: Config, same_preset: bool) -> tuple[Config, list[Change]]:
    """Returns the settings with which a stored run continues, and the changes that affect learning."""
    explicit = explicit_settings(config, with_preset=not same_preset)
    stored_settings = yielding_minibatches(stored.model_dump(), explicit)
    old, new = dotted(stored.model_dump()), dotted(Config(**merged(stored_settings, explicit)).model_dump())
    changes = [
        Change(key, old.get(key), new.get(key))
        for key in {**old, **new}
        if not _is_free_to_change(key) and _comparable(key, old.get(key)) != _comparable(key, new.get(key))
    ]
    if any(change.key in _BATCH_SIZES for change in changes):
        stored_settings["ppo"]["shuffle_block"] = None  # it was chosen for the old sizes
    return Config(**merged(stored_settings, explicit)), changes


def refuse_changes(changes: list[Change], run: object) -> None:
    """Raises UsageError unless the only change, if any, is a higher `total_steps`."""
    if refused := [c for c in changes if not (c.key == "total_steps" and c.new > c.old)]:
        raise UsageError(
            "\n  ".join([f"These settings differ from those of {run}:", *map(str, refused)])
            + "\nPass --allow-changes to continue with them, or give another --run-dir for a new run."
        )


def left_out(stored: Config, earlier: Collection[str], config: Config) -> list[str]:
    """Returns, as `key=value`, the settings that the run keeps although this command does not give them.

    `earlier` has the keys that earlier commands gave. A value that `config` has anyway is not listed.
    """
    explicit = dotted(explicit_settings(config))
    requested, kept = dotted(config.model_dump()), dotted(stored.model_dump())
    return [
        f"{key}={_format_value(kept[key])}"
        for key in earlier
        if key in kept and key not in (*explicit, "env.id") and kept[key] != requested.get(key)
    ]
