"""What makes two commands the same run, and which settings a run lets change."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from ppo_jax.config.resolve import AUTOMATIC
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted, merged
from ppo_jax.errors import UsageError

# These do not affect what is learned.
_FREE = ("checkpoint", "export", "logging", "devices", "kernels", "env.workers", "env.timeout_seconds")
_PATHS = ("env.id", "network.encoder")


def _is_free(key: str) -> bool:
    return key in _FREE or key.split(".")[0] in _FREE


def _comparable(key: str, value: Any) -> Any:
    """A user's file may move with its project, so only its name counts."""
    if key.endswith(_PATHS) and isinstance(value, str) and ".py:" in value:
        return PureWindowsPath(value).name  # which splits at either slash
    if key.endswith("imitation.demos") and value:
        return [PureWindowsPath(path).name for path in ([value] if isinstance(value, str) else value)]
    if key.endswith(".init_from") and isinstance(value, str):
        parts = PureWindowsPath(value).parts
        return parts[-3:] if parts[-2:-1] == ("checkpoints",) else parts[-1:]
    return value


def _without(settings: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in settings.items()
        if f"{prefix}{name}" not in keys
    }


def given_settings(config: Config, with_preset: bool = False) -> dict[str, Any]:
    """What the user set, nested. A preset's own values are ours, and may change with an upgrade."""
    settings = config.model_dump(exclude_unset=True)
    unset = {
        key for key, value in dotted(settings).items() if value is None and key in (*AUTOMATIC, "env.id")
    }
    preset = config._origin.preset if config._origin and not with_preset else None
    return _without(settings, {*unset, *(preset or ())})


def preset_of(config: Config) -> str | None:
    return config._origin.name if config._origin and config._origin.preset is not None else None


def digest(config: Config, **also: str | None) -> str:
    """Covers what the user gave that affects learning, and nothing of ours."""
    given = dotted(given_settings(config))
    parts = {key: _comparable(key, value) for key, value in given.items() if not _is_free(key)}
    others = {key: value for key, value in (also | {"preset": preset_of(config)}).items() if value}
    return hashlib.sha256(json.dumps([parts, others], sort_keys=True).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def continued(stored: Config, config: Config, same_preset: bool) -> tuple[Config, list[Change]]:
    """The settings with which a run goes on, and those of them that affect learning and are new."""
    before = stored.model_dump()
    given = given_settings(config, with_preset=not same_preset)
    old, new = dotted(before), dotted(Config(**merged(before, given)).model_dump())
    changes = [
        Change(key, old.get(key), new.get(key))
        for key in {**old, **new}
        if not _is_free(key) and _comparable(key, old.get(key)) != _comparable(key, new.get(key))
    ]
    if any(change.key in ("env.num_envs", "ppo.rollout_steps", "ppo.minibatches") for change in changes):
        before["ppo"]["shuffle_block"] = None  # it was chosen for the old sizes
    return Config(**merged(before, given)), changes


def refuse(changes: list[Change], run: object) -> None:
    """Raises unless the only change, if any, is a longer run."""
    if guarded := [c for c in changes if not (c.key == "total_steps" and c.new > c.old)]:
        raise UsageError(
            "\n  ".join([f"These settings differ from those of {run}:", *map(str, guarded)])
            + "\nPass --allow-changes to continue with them, or give another --run-dir for a new run."
        )


def left_out(stored: Config, earlier: Collection[str], config: Config) -> list[str]:
    """The settings that the user gave earlier and not now, as `key=value`. The run keeps them."""
    given, now, kept = (
        dotted(given_settings(config)),
        dotted(config.model_dump()),
        dotted(stored.model_dump()),
    )
    return [
        f"{key}={_shown(kept[key])}"
        for key in earlier
        if key in kept and key not in (*given, "env.id") and kept[key] != now.get(key)
    ]
