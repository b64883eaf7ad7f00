"""Reads `${NAME}` in a setting from the environment. Worker processes import it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ppo_jax.errors import UsageError

VARIABLE = r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}"

_MENTION = re.compile(rf"\$\$\{{|{VARIABLE}|\$\{{[^}}]{{0,20}}\}}?")  # the escape, a variable, or a mistake
_MIN_SECRET = 4  # characters. Shorter text is in any message by chance.

_names_read: set[str] = set()


def expanded(value: Any, setting: str) -> Any:
    """Returns a copy of a setting's value, with each `${NAME}` replaced by its text, and `$${` by `${`."""
    return _map_text(_expand, value, setting)


def escaped(value: Any) -> Any:
    """Returns the value for which `expanded` gives this one."""
    return _map_text(lambda text, _: text.replace("${", "$${"), value, "")


def names_in(settings: object) -> list[str]:
    """Returns the variables that some plain settings name."""
    return [name for name in _MENTION.findall(json.dumps(settings)) if name]


def hidden(message: str) -> str:
    """Returns a failure's message with `${NAME}` for the text of each variable that was read."""
    by_text = {os.environ.get(name, ""): f"${{{name}}}" for name in sorted(_names_read)}
    secrets = sorted((text for text in by_text if len(text) >= _MIN_SECRET), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, secrets)), lambda x: by_text[x[0]], message) if secrets else message


def _expand(text: str, setting: str) -> str:
    def replacement(mention: re.Match[str]) -> str:
        if mention[0] == "$${":
            return "${"
        if not (name := mention[1]):
            raise UsageError(
                f"{setting} has {mention[0]!r}, which is not a variable of the environment. Write ${{NAME}}, "
                "or $${ for the text ${."
            )
        if name not in os.environ:
            raise UsageError(
                f"{setting} needs the environment variable {name}, which is not set. Set it, or write "
                f"${mention[0]} for that very text."
            )
        _names_read.add(name)
        return os.environ[name]

    return _MENTION.sub(replacement, text)


def _map_text(function: Callable[[str, str], str], value: Any, setting: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _map_text(function, item, f"{setting}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_map_text(function, item, setting) for item in value]
    return function(value, setting) if isinstance(value, str) else value
