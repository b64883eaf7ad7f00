"""Lets a config in Python hold optimizers, networks, losses and rewards as objects.

A config is plain data, so each object is replaced by the name under which `utils.imports.resolve` finds it.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo_jax.utils import imports

_CODE_KEYS = {"ppo": ("optimizer", "learning_rate_schedule"), "network": ("encoder", "module")}
_MAX_DEPTH = 8


def with_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a config or of a behavior, with names in place of such objects."""
    named = dict(settings)
    for section, keys in _CODE_KEYS.items():
        if not isinstance(named.get(section), Mapping):
            continue
        named[section] = values = dict(named[section])
        for key in (key for key in keys if _is_code(values.get(key))):
            if (
                section == "network"
                and dataclasses.is_dataclass(module := values[key])
                and not inspect.isclass(module)
            ):
                fields = [x.name for x in dataclasses.fields(module) if x.name not in ("parent", "name")]
                changed = [x for x in fields if getattr(module, x) is not getattr(type(module), x, ...)]
                values[key], values[f"{key}_kwargs"] = type(module), {x: getattr(module, x) for x in changed}
            values[key] = _name(values[key])
    for section in ("losses", "rewards"):
        if isinstance(entries := named.get(section), Mapping):
            named[section] = {
                _name(key) if _is_code(key) else key: _with_source(x) for key, x in entries.items()
            }
    if isinstance(behaviors := named.get("behaviors"), Mapping):
        named["behaviors"] = {
            key: with_names(x) if isinstance(x, Mapping) else x for key, x in behaviors.items()
        }
    return named


def _with_source(entry: Any) -> Any:
    if isinstance(entry, Mapping) and _is_code(entry.get("source")):
        return {**entry, "source": _name(entry["source"])}
    return entry


def _is_code(value: Any) -> bool:
    return (
        callable(value) or hasattr(value, "reward") or (hasattr(value, "init") and hasattr(value, "update"))
    )


def _name(value: Any) -> str:
    """Returns the address of what can be imported. Anything else is known to this process alone.

    Its name then holds a hash of its numbers, so that a run notices another learning rate inside it.
    """
    if address := imports.address_of(value):
        return address
    function = getattr(value, "func", value)  # of a functools.partial
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    digest = hashlib.sha256(ascii(sorted(set(_constants("", value, 0)))).encode()).hexdigest()[:8]
    return imports.register(f"{name}-{digest}", value)


def _constants(name: str, value: Any, depth: int) -> Iterator[str]:
    """Yields `name=value` for the numbers and the text that an object holds or closes over."""
    if isinstance(value, int | float | str):
        yield f"{name}={value!r}"
    elif hasattr(value, "tolist") and hasattr(value, "shape") and not inspect.isclass(value):
        yield f"{name}={value.tolist()!r}"
    elif depth < _MAX_DEPTH:
        parts: Mapping[Any, Any] = {}
        if inspect.isfunction(value):
            yield value.__qualname__
            parts = inspect.getclosurevars(value).nonlocals
            if not imports.is_installed(Path(value.__code__.co_filename)):
                parts = {**parts, "constants": [x for x in value.__code__.co_consts if x != value.__doc__]}
        elif isinstance(value, functools.partial):
            parts = {"function": value.func, "args": value.args, **value.keywords}
        elif isinstance(value, tuple | list):
            parts = {f"{name}[{index}]": item for index, item in enumerate(value)}
        elif not (inspect.isclass(value) or inspect.ismodule(value)):
            parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, part in parts.items():
            yield from _constants(str(key), part, depth + 1)
