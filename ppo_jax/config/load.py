"""A Config from a YAML file or a preset plus overrides, and back to YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ppo_jax.config.errors import missing_space, respelled
from ppo_jax.config.schema import Config, Origin
from ppo_jax.config.values import MAX_BYTES, Key, SettingError, clipped, dotted, plain, quoted, spelled
from ppo_jax.config.yaml import YamlError, read_yaml, write_yaml
from ppo_jax.errors import UsageError, suggest


def load_config(source: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Reads and validates settings.

    Args:
        source: A YAML file, a preset's name, or None to start from the defaults.
        overrides: Each is `key.path=value` with a YAML value, as in `network.hidden=[32,32]`. The last wins.

    Raises:
        UsageError: For any bad input, with the file, the key and the way out.
    """
    if isinstance(overrides, str):
        raise UsageError(f"overrides must be a list, as in [{quoted(overrides)}].")
    is_preset = isinstance(source, str) and source in preset_names()
    path = None if source is None else _presets() / f"{source}.yaml" if is_preset else _file(source)
    from_file, lines = _read_file(path) if path else ({}, {})
    changes = [_Override.parse(text) for text in overrides]

    settings = from_file
    for change in changes:
        settings = change.applied(settings)
    try:
        config = validated(settings)
    except SettingError as error:
        raise UsageError(f"{_place(error.key, path, lines, changes)}: {error}") from None

    if path:
        given = dotted(config.model_dump(exclude_unset=True))
        replaced = [".".join(key) + "." for change in changes for key in change.replaces()]
        left = {key: value for key, value in given.items() if not f"{key}.".startswith(tuple(replaced))}
        config._origin = Origin(path.stem, left if is_preset else None)
    return config


def validated(data: Mapping[str, Any]) -> Config:
    """The Config for a dict of settings, or a UsageError."""
    if not isinstance(data, Mapping):
        raise UsageError(f"the settings must be a dict, not {quoted(data)}.")
    config = Config(**plain(data))
    plain(config.model_dump())  # with the defaults added it must still be within the limits, to load back
    _check_params(config.env.params, ("env", "params"))
    for index, lesson in enumerate(config.curriculum):
        _check_params(lesson.params, ("curriculum", index, "params"))
    return config


def dump_config(config: Config) -> str:
    """Every setting as YAML, in the schema's order. It loads back to an equal Config."""
    return write_yaml(config.model_dump())


def preset_names() -> list[str]:
    """The names that stand for a config that comes with the package."""
    return sorted(path.stem for path in _presets().glob("*.yaml"))


def _presets() -> Path:
    installed = Path(__file__).parent / "presets"
    return installed if installed.is_dir() else Path(__file__).parents[2] / "configs"


def _file(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise UsageError(f"{quoted(source)} is not a config. Give a YAML file or a preset's name.")
    path = Path(os.path.expanduser(source))
    shown = clipped(str(path), 200)
    if os.path.isdir(path):
        run = " To continue the run in it, add --run-dir." if os.path.isfile(path / "run.json") else ""
        raise UsageError(f"{shown} is a directory. Give a YAML file or a preset's name.{run}")
    if os.path.exists(path):
        return path
    for suffix in (".yaml", ".yml"):
        if os.path.isfile(meant := f"{os.path.splitext(path)[0]}{suffix}"):
            raise UsageError(f"there is no file {shown}. Did you mean {clipped(meant, 200)}?")
    if re.search(r":\w|-v\d+$", str(path)):
        raise UsageError(f"{shown} is neither a file nor a preset. If it is an env, write env.id={shown}.")
    if len(path.parts) > 1 or (path.suffix and path.stem not in preset_names()):
        raise UsageError(f"there is no file {shown}. Check the path, or give a preset's name.")
    raise UsageError(f"{shown} is neither a file nor a preset. {suggest(path.stem, preset_names())}")


def _read_file(path: Path) -> tuple[dict[str, Any], dict[Key, int]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(
            f"{path} is over {MAX_BYTES // 2**20} MiB, the limit for a config. Is it the right file?"
        )
    try:
        settings, lines = read_yaml(content)
    except YamlError as error:
        raise UsageError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None
    if settings is None:
        return {}, {}
    if not isinstance(settings, dict):
        advice = missing_space(settings) if isinstance(settings, str) else None
        advice = advice or "Write `key: value` lines, such as `total_steps: 1e6`."
        raise UsageError(f"{path}: {quoted(settings)} is not a set of settings. {advice}")
    return _with_absolute_paths(settings, path.parent), lines


def _with_absolute_paths(settings: Any, base: Path, key: Key = ()) -> Any:
    """The settings that name a user's file, made absolute from `base`."""
    if isinstance(settings, dict) and len(key) < 4:
        return {name: _with_absolute_paths(item, base, (*key, name)) for name, item in settings.items()}
    own = key[2:] if key[:1] == ("behaviors",) else key
    if own == ("imitation", "demos") and isinstance(settings, list):
        return [_with_absolute_paths(item, base, key) for item in settings]
    if not isinstance(settings, str):
        return settings
    if own in (("imitation", "demos"), ("init_from",)) and not settings.startswith("minari:"):
        return _absolute(settings, base)
    file, _, name = settings.rpartition(":")
    names_code = own in (("env", "id"), ("network", "encoder")) and file.endswith(".py")
    return f"{_absolute(file, base)}:{name}" if names_code else settings


def _absolute(file: str, base: Path) -> str:
    if PureWindowsPath(file).is_absolute() or "\0" in file:
        return file
    # realpath, since `..` after a symbolic link does not mean what it seems to.
    folder, file_name = os.path.split(base / os.path.expanduser(file))
    return os.path.join(os.path.realpath(folder), file_name)


def _check_params(value: Any, key: Key) -> None:
    """Env parameters are free-form, so `9,81` would otherwise reach the env as text."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_params(item, (*key, name))
    elif isinstance(value, str) and (number := respelled(value)):
        raise SettingError(f"{spelled(key)}={quoted(value)} must be a number. Write {number}.", key)


@dataclass(frozen=True)
class _Override:
    text: str
    settings: dict[str, Any]  # `a.b=1` is {"a": {"b": 1}}

    @classmethod
    def parse(cls, text: str) -> "_Override":
        if not isinstance(text, str) or "=" not in text:
            raise UsageError(f"{quoted(text)} is not an override. Write key=value, as in ppo.gamma=0.99.")
        where = f"override {clipped(text)}"
        if len(text) > MAX_BYTES:
            raise UsageError(f"{where}: this is over {MAX_BYTES // 2**20} MiB, the limit for a config.")
        name, _, written = (part.strip() for part in text.partition("="))
        key = name.split(".")
        if not all(key):
            raise UsageError(f"{where}: the key has an empty part. Write it as in ppo.gamma=0.99.")
        if not written or written.startswith("#"):
            raise UsageError(f"{where}: the value is missing. Write null for none, and put text in quotes.")
        if key[-1].isdigit() and key[0] != "env":
            raise UsageError(f"{where}: give the whole list, as in network.hidden=[64,64].")
        try:
            # A path may hold anything, also what YAML would take for a comment or a bracket.
            is_path = (
                (name == "env.id" or key[-2:] == ["network", "encoder"])
                and ".py:" in written
                and written[0] not in "'\""
            )
            value = written if is_path else read_yaml(written)[0]
            for part in reversed(key):
                value = {part: value}
            return cls(text, _with_absolute_paths(plain(value), Path()))
        except (YamlError, SettingError) as error:
            raise UsageError(f"{where}: {error}") from None

    def replaces(self) -> list[tuple[str, ...]]:
        """The keys that get a new value. A section in braces sets only the keys that it names."""

        def leaves(value: Any) -> list[tuple[str, ...]]:
            if not isinstance(value, dict) or not value:
                return [()]
            return [(name, *key) for name, item in value.items() for key in leaves(item)]

        return leaves(self.settings)

    def applied(self, settings: dict[str, Any]) -> dict[str, Any]:
        def lay(base: Any, over: Any) -> Any:
            if not (isinstance(base, dict) and isinstance(over, dict) and over):
                return over
            return base | {name: lay(base.get(name), item) for name, item in over.items()}

        return lay(settings, self.settings)


def _place(key: Key, path: Path | None, lines: Mapping[Key, int], changes: Sequence[_Override]) -> str:
    """Where the setting with this key was written."""
    for change in reversed(changes):
        if key and any(key[: len(own)] == own[: len(key)] for own in change.replaces()):
            return f"override {clipped(change.text)}"
    for length in range(len(key), 0, -1):
        if key[:length] in lines:
            return f"{path}, line {lines[key[:length]]}"
    return str(path or "overrides")
