"""Loads a Config from a YAML file or a preset plus overrides, and dumps one as YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ppo_jax.config.environment import with_variables
from ppo_jax.config.errors import missing_space_hint, respell_number
from ppo_jax.config.extensions import by_name
from ppo_jax.config.foreign import is_ml_agents, is_rl_zoo
from ppo_jax.config.schema import Config, Origin, yielding_minibatches
from ppo_jax.config.values import (
    MAX_BYTES,
    Key,
    SettingError,
    dotted,
    format_key,
    format_value,
    shorten,
    to_plain,
)
from ppo_jax.config.yaml import YamlError, read_yaml, write_yaml
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import console

# By suffix, what to do with a file that was given in place of a config.
_OTHER_FILES = {
    ".py": "If it defines an env, write env.id={path}:Name.",
    ".toml": "Write the settings as YAML.",
    ".onnx": "To score a model, use `ppo-jax evaluate`.",
    ".zip": "Models of Stable-Baselines3 cannot be loaded, but docs/from-sb3.md converts their settings.",
}


# The ends of the keys whose value may be `file.py:Name`.
CODE_SETTINGS = (
    "env.id",
    "network.encoder",
    "network.module",
    "ppo.optimizer",
    "ppo.learning_rate_schedule",
    ".source",
)
GAME_PATH = r"(unity|godot):(?!editor$)(.+)"  # an `env.id` that names a build
_DATA_SETTINGS = (
    ("imitation", "demos"),
    ("rewards", "gail", "demos"),
    ("init_from",),
    ("distill", "teacher"),
)


def load_config(source: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Reads and validates settings.

    Args:
        source: A YAML file, a preset's name, or None to start from the defaults.
        overrides: Each is `key.path=value` with a YAML value, as in `network.hidden=[32,32]`. The last wins.

    Raises:
        UsageError: For any bad input, with the file, the key and the fix.
    """
    if isinstance(overrides, str):
        raise UsageError(f"overrides must be a list, as in [{format_value(overrides)}].")
    is_preset = isinstance(source, str) and source in preset_names()
    path = None
    if source is not None:
        path = _presets() / f"{source}.yaml" if is_preset else _find_file(source)
    from_file, lines = read_yaml_file(path) if path else ({}, {})
    if is_ml_agents(from_file):
        raise UsageError(f"{path} is a config of Unity ML-Agents. Convert it with `ppo-jax import-config`.")
    if is_rl_zoo(from_file):
        raise UsageError(
            f"{path} holds RL Zoo's hyperparameters. Convert an entry: ppo-jax import-config FILE ENTRY"
        )
    parsed_overrides = [_parse_override(text) for text in overrides]

    settings = from_file
    for override in parsed_overrides:  # first, so that two overrides which give both are still refused
        settings = yielding_minibatches(settings, override.settings)
    for override in parsed_overrides:
        settings = _overlay(settings, override.settings)
    try:
        config = validate_config(settings)
    except SettingError as error:
        raise UsageError(f"{_where_written(error.key, path, lines, parsed_overrides)}: {error}") from None
    _warn_of_text(config.env.kwargs, config.env.params)

    if path:
        explicit = dotted(config.model_dump(exclude_unset=True))
        replaced = [".".join(key) + "." for override in parsed_overrides for key in override.replaced_keys]
        not_overridden = {
            key: value for key, value in explicit.items() if not f"{key}.".startswith(tuple(replaced))
        }
        config._origin = Origin(path.stem, not_overridden if is_preset else None)
    return config


def validate_config(data: Mapping[str, Any]) -> Config:
    """Returns the Config for a dict of settings. Raises UsageError for bad input."""
    if not isinstance(data, Mapping):
        raise UsageError(f"the settings must be a dict, not {format_value(data)}.")
    config = Config(**to_plain(data))
    to_plain(config.model_dump())  # with the defaults added it must still be within the limits, to load back
    _check_params(config.env.params, ("env", "params"))
    for index, lesson in enumerate(config.curriculum):
        _check_params(lesson.params, ("curriculum", index, "params"))
    return config


def dump_config(config: Config) -> str:
    """Returns every setting as YAML, in the schema's order. It loads back to an equal Config."""
    return write_yaml(config.model_dump())


def preset_names() -> list[str]:
    """Returns the names of the configs that come with the package."""
    return sorted(path.stem for path in _presets().glob("*.yaml"))


def _presets() -> Path:
    """Returns the folder of presets, which is inside an installed package, and `configs/` in a checkout."""
    installed = Path(__file__).parent / "presets"
    return installed if installed.is_dir() else Path(__file__).parents[2] / "configs"


def _find_file(source: str | os.PathLike[str]) -> Path:
    """Returns the path of a config file. If there is none, the error says what was probably meant."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise UsageError(f"{format_value(source)} is not a config. Give a YAML file or a preset's name.")
    path = Path(os.path.expanduser(source))
    shown = shorten(str(path), 200)
    if os.path.isdir(path):
        run_hint = " To continue the run in it, add --run-dir." if os.path.isfile(path / "run.json") else ""
        raise UsageError(f"{shown} is a directory. Give a YAML file or a preset's name.{run_hint}")
    if os.path.exists(path):
        if advice := _OTHER_FILES.get(path.suffix.lower()):
            raise UsageError(f"{shown} is not a YAML config. {advice.format(path=shown)}")
        return path
    for suffix in (".yaml", ".yml"):
        if os.path.isfile(similar := f"{os.path.splitext(path)[0]}{suffix}"):
            raise UsageError(f"there is no file {shown}. Did you mean {shorten(similar, 200)}?")
    if re.search(r":\w|-v\d+$", str(path)):
        raise UsageError(f"{shown} is neither a file nor a preset. If it is an env, write env.id={shown}.")
    if len(path.parts) > 1 or (path.suffix and path.stem not in preset_names()):
        raise UsageError(f"there is no file {shown}. Check the path, or give a preset's name.")
    raise UsageError(f"{shown} is neither a file nor a preset. {suggest(path.stem, preset_names())}")


def read_yaml_file(path: Path) -> tuple[dict[str, Any], dict[Key, int]]:
    """Returns a file's settings, with paths made absolute, and the line of each key."""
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
        hint = missing_space_hint(settings) if isinstance(settings, str) else None
        hint = hint or "Write `key: value` lines, such as `total_steps: 1e6`."
        raise UsageError(f"{path}: {format_value(settings)} is not a set of settings. {hint}")
    try:
        return with_absolute_paths(with_variables(settings), path.parent), lines
    except SettingError as error:
        raise UsageError(f"{locate(error.key, path, lines)}: {error}") from None


def with_absolute_paths(settings: Any, base: Path, key: Key = ()) -> Any:
    """Returns the settings with those that name a user's file made absolute, starting from `base`."""
    if key in (("losses",), ("rewards",)):
        settings = by_name(settings)
    if isinstance(settings, dict) and len(key) < 4:
        return {name: with_absolute_paths(item, base, (*key, name)) for name, item in settings.items()}
    if key == ("env", "wrappers") and isinstance(settings, list):
        return [
            {_code_from(base, name): x for name, x in entry.items()}
            if isinstance(entry, dict)
            else _code_from(base, entry)
            for entry in settings
        ]
    setting = key[2:] if key[:1] == ("behaviors",) else key  # without `behaviors.<name>`
    if setting in _DATA_SETTINGS and isinstance(settings, list):
        return [with_absolute_paths(item, base, key) for item in settings]
    if not isinstance(settings, str):
        return settings
    if setting in _DATA_SETTINGS and not settings.startswith("minari:"):
        return _make_absolute(settings, base)
    if key == ("env", "id") and (game := re.fullmatch(GAME_PATH, settings)):
        return f"{game[1]}:{_make_absolute(game[2], base)}"
    names_code = ".".join(map(str, key)).endswith(CODE_SETTINGS) and not {"kwargs", "params"} & set(key)
    return _code_from(base, settings) if names_code else settings


def _code_from(base: Path, address: Any) -> Any:
    """Returns `file.py:Name` with an absolute path, and anything else as it is."""
    file, _, name = str(address).rpartition(":")
    return (
        f"{_make_absolute(file, base)}:{name}"
        if isinstance(address, str) and file.endswith(".py")
        else address
    )


def _make_absolute(file: str, base: Path) -> str:
    if PureWindowsPath(file).is_absolute() or "\0" in file or re.match(r"[A-Za-z][\w+]+://", file):
        return file
    # realpath, since `..` after a symbolic link does not mean what it seems to.
    folder, file_name = os.path.split(base / os.path.expanduser(file))
    return os.path.join(os.path.realpath(folder), file_name)


def _check_params(value: Any, key: Key) -> None:
    """Refuses numbers such as `9,81` among the free-form env parameters, which would stay text."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_params(item, (*key, name))
    elif isinstance(value, str) and (number := respell_number(value)):
        or_list = " For several numbers, write a list in brackets." * ("," in value)
        raise SettingError(
            f"{format_key(key)}={format_value(value)} must be a number. Write {number}.{or_list}", key
        )


def _warn_of_text(kwargs: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Warns of `9,81` and `None` among an env's values. YAML reads them as text, which an env may take."""
    for key, value in dotted({"kwargs": kwargs, "params": params}, "env.").items():
        if value == "None":
            console.warn(f"{shorten(key)} is the text 'None'. For Python's None, write null.")
        elif isinstance(value, str) and "," in value and (number := respell_number(value)):
            console.warn(f"{shorten(key)} is the text {format_value(value)}. For a number, write {number}.")


class _Override(NamedTuple):
    """One `key.path=value` argument."""

    text: str
    settings: dict[str, Any]  # `a.b=1` is {"a": {"b": 1}}
    replaced_keys: list[tuple[str, ...]]


def _parse_override(text: str) -> _Override:
    if not isinstance(text, str) or "=" not in text:
        raise UsageError(f"{format_value(text)} is not an override. Write key=value, as in ppo.gamma=0.99.")
    where = f"override {shorten(text)}"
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
            name.endswith(CODE_SETTINGS)
            and (".py:" in written or re.fullmatch(GAME_PATH, written))
            and written[0] not in "'\""
        )
        value = written if is_path else read_yaml(written)[0]
        for part in reversed(key):
            value = {part: value}
        settings = with_absolute_paths(with_variables(to_plain(value)), Path())
    except (YamlError, SettingError) as error:
        raise UsageError(f"{where}: {error}") from None
    return _Override(text, settings, _leaf_keys(settings))


def _leaf_keys(value: Any) -> list[tuple[str, ...]]:
    """Returns the keys that get a new value. A section in braces sets only the keys that it names."""
    if not isinstance(value, dict) or not value:
        return [()]
    return [(name, *key) for name, item in value.items() for key in _leaf_keys(item)]


def _overlay(base: Any, over: Any) -> Any:
    """Returns `base` with an override's settings. Unlike in `merged`, an empty `{}` clears a section."""
    if not (isinstance(base, dict) and isinstance(over, dict) and over):
        return over
    return base | {name: _overlay(base.get(name), item) for name, item in over.items()}


def _where_written(
    key: Key, path: Path | None, lines: Mapping[Key, int], overrides: Sequence[_Override]
) -> str:
    """Returns the override, or the file and line, that set `key`."""
    for override in reversed(overrides):
        if key and any(key[: len(replaced)] == replaced[: len(key)] for replaced in override.replaced_keys):
            return f"override {shorten(override.text)}"
    return locate(key, path, lines) if path else "overrides"


def locate(key: Key, path: Path, lines: Mapping[Key, int]) -> str:
    """Returns the file and the line of `key`, or else of the nearest section that holds it."""
    while key and key not in lines:
        key = key[:-1]
    return f"{path}, line {lines[key]}" if key else str(path)
