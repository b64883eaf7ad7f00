"""From an env id to an env, and back."""

import ast
import inspect
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ppo_jax import user_code
from ppo_jax.config.env import EnvConfig
from ppo_jax.envs import suites
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.digest import digest_tree
from ppo_jax.envs.host import parallel_env, registered
from ppo_jax.envs.host.recipe import Recipe
from ppo_jax.envs.host.registered import Registered
from ppo_jax.envs.joint import joined
from ppo_jax.envs.protocol import Env
from ppo_jax.errors import UsageError, suggest


def make_env(config: EnvConfig) -> Env:
    """Builds the JAX env that `config.id` names, with `config.kwargs`."""
    found = recipe(config)
    env = build(found)
    if not isinstance(env, Env):
        env.close()
        raise UsageError(f"{found.label} gives a Gymnasium env, and this needs a ppo_jax.Env.")
    return env


def recipe(config: EnvConfig, lessons: Sequence[Mapping[str, Any]] = ()) -> Recipe:
    """How to make the env that `config.id` names, of either kind."""
    if config.id is None:
        raise UsageError(f"env.id is not set. {suggest('', BUILT_IN)} {_OWN_ENV}")
    kind, place, name = _parse(config.id)
    maker = kind.find(place, name)
    address = registered.PREFIX + maker.name if isinstance(maker, Registered) else config.id
    return Recipe.of(maker, address, env_name(config.id), config, lessons)


def build(recipe: Recipe, render_mode: str | None = None) -> Env | gymnasium.Env:
    """A JAX env, or a Gymnasium env in its wrappers. `render_mode` is for the latter."""
    maker, label = recipe.maker, recipe.label
    if _is_env_class(maker) and (missing := sorted(getattr(maker, "__abstractmethods__", ()))):
        raise UsageError(
            f"{label} does not define {' or '.join(missing)}. "
            "An env needs reset(self, key, params) and step(self, key, state, action, params)."
        )
    if _is_env_class(maker) or inspect.isfunction(maker):
        _check_kwargs(maker, label, recipe.kwargs)
    env = recipe.make_bare(None if _is_env_class(maker) else render_mode)
    if isinstance(env, gymnasium.Env) or parallel_env.is_parallel(env):
        return recipe.wrap(env)
    if not isinstance(env, Env):
        raise UsageError(f"{label} gives {type(env).__name__}, which is not an env. {_WHAT_TO_NAME}")
    refuse_wrappers(label, recipe.wrappers)
    return joined(env)


def refuse_wrappers(label: str, wrappers: Sequence[Any]) -> None:
    """For a JAX env."""
    if wrappers:
        way_out = f"Write env.id=gymnasium:{label}, or leave" if label in BUILT_IN else "Leave"
        raise UsageError(f"env.wrappers is for Gymnasium envs, and {label} is a JAX env. {way_out} them out.")


def makes_host_env(maker: Callable[..., Any]) -> bool | None:
    """None if only calling it can tell."""
    if isinstance(maker, Registered) or _is_gymnasium_class(maker):
        return True
    is_suite = getattr(getattr(maker, "func", None), "__module__", "").startswith(suites.__name__)
    return False if is_suite or _is_env_class(maker) else None


def describe_env(env: Env) -> tuple[str | None, dict[str, Any]]:
    """The id and kwargs from which `make_env` rebuilds an instance.

    The id is None if another process could not: the class is local or from a notebook, or an argument
    is not JSON. The kwargs then hold the arguments that are. Tuples come back as lists.
    """
    args, keywords = env._constructed_with
    parameters = _signature(type(env)).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        names = []
    kwargs = {}
    for name, value in [*zip(names, args, strict=False), *keywords.items()]:
        plain = _plain(value)
        if plain is not _NOT_JSON:
            kwargs[name] = plain
    complete = len(kwargs) == len(args) + len(keywords)
    return (id_of(type(env)) if complete else None), kwargs


def env_name(id: str) -> str:
    """The id without its file's directory: fit to show, and to put in a model that others get."""
    match = re.fullmatch(_FILE, id)
    return PureWindowsPath(match["place"]).name + id[match.end("place") :] if match else id  # splits at / too


def code_digest(id: str) -> str | None:
    """A sha256 of the parsed code of the user's env file; None for a built-in or installed env."""
    kind, place, _ = _parse(id)
    path = kind.source(place)
    if path is None:
        return None
    source = user_code.read_source(path)
    try:
        return digest_tree(ast.parse(source, path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(user_code.explain(f"Reading {path}", error)) from None


# The kinds of id.

_OWN_ENV = "An env of your own is named path/file.py:Name or pkg.mod:Name."
_WHAT_TO_NAME = "Name a subclass of ppo_jax.Env or gymnasium.Env, or a function that returns an instance."
_FILE = r"(?P<place>.+\.py)(?::(?P<name>[^:/\\]*))?"


def _plain_name(place: str, name: str) -> Callable[..., Any]:
    return BUILT_IN[name] if name in BUILT_IN else registered.find(name, BUILT_IN, _OWN_ENV)


def _in_gymnasium(place: str, name: str) -> Callable[..., Any]:
    return registered.find(name)


def _in_file(place: str, name: str) -> Callable[..., Any]:
    return _member(user_code.import_file(_file_source(place)), place, name)


def _in_module(place: str, name: str) -> Callable[..., Any]:
    return _member(user_code.import_module(place), place, name)


def _file_source(place: str) -> Path:
    return Path(place).expanduser()


def _module_source(place: str) -> Path | None:
    loaded = getattr(sys.modules.get(place), "__file__", None)
    path = Path(loaded or user_code.find_module(place).origin or "")
    return path if path.suffix == ".py" and not user_code.is_installed(path) else None


class _Kind(NamedTuple):
    pattern: str  # splits an id into a place and a name
    find: Callable[[str, str], Callable[..., Any]]  # place, name -> what to call with env.kwargs
    source: Callable[[str], Path | None] = lambda place: None  # place -> the user's own file


# The first match wins, so prefixes go at the top.
_KINDS = (
    _Kind(rf"(?P<place>){registered.PREFIX}(?P<name>.*)", _in_gymnasium),
    _Kind(rf"(?P<place>{'|'.join(suites.PACKAGES)}):(?P<name>.*)", suites.find),
    _Kind(_FILE, _in_file, _file_source),
    _Kind(r"(?P<place>\w+(?:\.\w+)*):(?P<name>[\w.]*)", _in_module, _module_source),
    _Kind(r"(?P<place>)(?P<name>.*)", _plain_name),
)


def _parse(id: str) -> tuple[_Kind, str, str]:
    matches = ((kind, re.fullmatch(kind.pattern, id, re.DOTALL)) for kind in _KINDS)
    return next((kind, match["place"], match["name"] or "") for kind, match in matches if match)


# Building an env.


def _member(module: ModuleType, place: str, name: str) -> Callable[..., Any]:
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        defined = {key: value for key, value in vars(module).items() if not key.startswith("_")}
        envs = [
            key
            for key, value in defined.items()
            if (_is_env_class(value) or _is_gymnasium_class(value)) and value not in (Env, gymnasium.Env)
        ]
        functions = [
            key
            for key, value in defined.items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        if not name:
            raise UsageError(f"Say which env in {place}, as in {place}:{[*envs, 'Name'][0]}.") from None
        if user_code.was_stopped(module):
            raise UsageError(
                f"{place} starts training before it defines {name}. Check the name, and put the training "
                f'under `if __name__ == "__main__":`. {suggest(name, envs + functions)}'
            ) from None
        raise UsageError(f"{place} has no {name}. {suggest(name, envs + functions)}") from None
    if not callable(found):
        raise UsageError(f"{name} in {place} is an instance of {type(found).__name__}. {_WHAT_TO_NAME}")
    return found


def _is_env_class(value: Any) -> bool:
    return isinstance(value, type) and Env in value.__mro__


def _is_gymnasium_class(value: Any) -> bool:
    return isinstance(value, type) and gymnasium.Env in value.__mro__


def _signature(maker: Any) -> inspect.Signature:
    if not _is_env_class(maker):
        return inspect.signature(maker)
    # Env.__new__ takes anything, and then object.__init__ ignores what it is given.
    if maker.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.signature(maker.__init__.__get__(maker))


def _check_kwargs(maker: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> None:
    parameters = _signature(maker).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    params = getattr(maker, "default_params", None)
    for name in kwargs:
        if name in named or takes_any:
            continue
        if isinstance(params, Mapping) and name in params:
            way_out = f"It is a param: set env.params.{name}."
        else:
            way_out = suggest(name, named) if named else "It takes none."
        raise UsageError(f"env.kwargs.{name} is not an argument of {label}. {way_out}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in kwargs:
            raise UsageError(f"{label} needs the argument {name}. Set env.kwargs.{name}.")


# Naming an env that was built in Python.

_NOT_JSON = object()


def _plain(value: Any) -> Any:
    """A value as strict JSON data, or `_NOT_JSON`."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (list, tuple):
        items = [_plain(item) for item in value]
        return _NOT_JSON if _NOT_JSON in items else items
    if type(value) is dict and all(type(key) is str for key in value):
        entries = {key: _plain(item) for key, item in value.items()}
        return _NOT_JSON if _NOT_JSON in entries.values() else entries
    is_scalar = type(value) in (type(None), bool, int, str) or (type(value) is float and np.isfinite(value))
    return value if is_scalar else _NOT_JSON


def id_of(cls: Any) -> str | None:
    """The id of a class or a function; None if another process could not import it."""
    for id, built_in in BUILT_IN.items():
        if cls is built_in:
            return id
    module = sys.modules.get(getattr(cls, "__module__", ""))
    path = Path(getattr(module, "__file__", None) or "")
    try:
        if not path.is_file() or operator.attrgetter(cls.__qualname__)(module) is not cls:
            return None
    except AttributeError:  # it was defined in a function
        return None
    # A file that we loaded by path has a made-up module name, wherever it lies.
    by_path = cls.__module__ == "__main__" or user_code.was_loaded_by_path(cls.__module__)
    if user_code.is_installed(path) and not by_path:
        return f"{cls.__module__}:{cls.__qualname__}"
    return f"{path.resolve()}:{cls.__qualname__}" if path.suffix == ".py" else None
