"""Turns the `env` settings into an `EnvFactory`, for each kind of env id."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import gymnasium

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import ids, registered, simulators, suites
from ppo_jax.envs.base import Env
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.factory import WHAT_TO_NAME, EnvFactory
from ppo_jax.envs.registered import Registered
from ppo_jax.envs.simulators import SimulatorId
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import imports

_FILE = r"(?P<place>.+\.py)(?::(?P<name>[^:/\\]*))?"


def make_env(settings: EnvConfig, render_mode: str | None = None) -> Env | gymnasium.Env:
    """Builds the env that `settings.id` names. See `EnvFactory.make`."""
    factory = env_factory(settings)
    return factory.make(None if _is_env_class(factory.constructor) else render_mode)


def env_factory(
    settings: EnvConfig,
    lessons: Sequence[Mapping[str, Any]] = (),
    python_env: Env | Callable[..., Any] | None = None,
    label: str | None = None,
) -> EnvFactory:
    """Returns the factory of an env, once its constructor has been found to take `settings.kwargs`.

    Args:
        lessons: The params of each lesson of the curriculum.
        python_env: A JAX env or a constructor that was passed in Python. It takes the place of the id.
        label: Its name in messages, if it has no id.
    """
    if isinstance(python_env, Env):
        factory = EnvFactory.of(lambda: python_env, None, type(python_env).__name__, settings, lessons)
        return dataclasses.replace(factory, kwargs={})  # it was built with them
    constructor, address = python_env, settings.id
    if constructor is None:
        if address is None:
            raise UsageError(f"env.id is not set. {suggest('', BUILT_IN)} {ids.OWN_ENV}")
        kind, place, name = _parse(address)
        constructor = kind.find(place, name)
        if address.startswith("playground:"):
            constructor = functools.partial(constructor, settings.randomize)
    if isinstance(constructor, Registered):
        address = registered.PREFIX + constructor.name
    factory = EnvFactory.of(constructor, address, label or env_name(str(settings.id)), settings, lessons)
    if _is_env_class(constructor) and (missing := sorted(getattr(constructor, "__abstractmethods__", ()))):
        raise UsageError(
            f"{factory.label} does not define {' or '.join(missing)}. "
            "An env needs reset(self, key, params) and step(self, key, state, action, params)."
        )
    if _is_env_class(constructor) or inspect.isfunction(constructor):
        _check_kwargs(constructor, factory.label, factory.kwargs)
    return factory


def env_name(env_id: str) -> str:
    """Returns an id without its file's directory, for messages and for models that others get."""
    if simulators.is_game(env_id):
        prefix, _, path = env_id.partition(":")
        return f"{prefix}:{PureWindowsPath(path).name}"
    return imports.without_directory(env_id)


def is_library_env(env_id: str | None) -> bool:
    """Returns whether an env is built in, or Gymnasium's, ALE's or a suite's own. It runs no user's code."""
    if env_id is None:
        return False
    prefix, _, name = env_id.partition(":")
    if env_id in BUILT_IN or prefix in (*suites.PACKAGES, "ale-vector", "envpool"):
        return True
    name = name if prefix in ("gymnasium", "gymnasium-vector") else env_id
    try:
        entry_point = name.rpartition(":")[0] in ("", "ale_py") and registered.find(name).spec.entry_point
    except UsageError:
        return False
    return str(entry_point).startswith(("gymnasium.envs.", "ale_py."))


def source_file(env_id: str) -> Path | None:
    """Returns the user's own file that defines an env, or None for a built-in or installed env."""
    kind, place, _ = _parse(env_id)
    return kind.source_file(place)


def constructor_signature(constructor: Any) -> inspect.Signature:
    """Returns the arguments of a function or an env class."""
    if not _is_env_class(constructor):
        return inspect.signature(constructor)
    # Env.__new__ takes anything, and then object.__init__ ignores what it is given.
    if constructor.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.signature(constructor.__init__.__get__(constructor))


def _find_by_name(place: str, name: str) -> Callable[..., Any]:
    return BUILT_IN[name] if name in BUILT_IN else ids.find_registered(name)


def _find_in_user_code(place: str, name: str) -> Callable[..., Any]:
    def is_candidate(value: Any) -> bool:
        if isinstance(value, type):
            bases = (Env, gymnasium.Env, gymnasium.vector.VectorEnv)
            return issubclass(value, bases) and value not in bases
        return inspect.isfunction(value)

    constructor = imports.resolve(f"{place}:{name}", "env.id", is_candidate)
    if not callable(constructor):
        raise UsageError(f"{name} in {place} is an instance of {type(constructor).__name__}. {WHAT_TO_NAME}")
    return constructor


def _find_in_module(module: str, name: str) -> Callable[..., Any]:
    try:
        return _find_in_user_code(module, name)
    except UsageError as error:
        if error.__cause__ or "." in module or "Did you mean" in str(error):
            raise
        prefixes = ", ".join(
            [registered.PREFIX, *(f"{suite}:" for suite in (*suites.PACKAGES, *simulators.PREFIXES))]
        )
        raise UsageError(
            f"{error} If {module} is a library of envs, note that ids can start with {prefixes} and no other "
            f"library. For one that registers with Gymnasium, write {registered.PREFIX}{module}:{name}. For "
            "one in JAX, wrap its env in a ppo_jax.Env."
        ) from None


def _module_file(module: str) -> Path | None:
    loaded = getattr(sys.modules.get(module), "__file__", None)
    path = Path(loaded or imports.find_module(module).origin or "")
    return path if path.suffix == ".py" and not imports.is_installed(path) else None


class _IdKind(NamedTuple):
    """One way to write `env.id`."""

    pattern: str  # splits an id into a place and a name
    find: Callable[[str, str], Callable[..., Any]]  # from the place and the name to the env's constructor
    source_file: Callable[[str], Path | None] = lambda place: None  # from the place to the user's own file


# The first match wins, so prefixes go at the top.
_ID_KINDS = (
    _IdKind(rf"(?P<place>{'|'.join(simulators.PREFIXES)}):(?P<name>.*)", SimulatorId),
    _IdKind(rf"(?P<place>){registered.PREFIX}(?P<name>.*)", lambda _, name: registered.find(name)),
    _IdKind(rf"(?P<place>{'|'.join(suites.PACKAGES)}):(?P<name>.*)", suites.find),
    _IdKind(_FILE, _find_in_user_code, lambda place: Path(place).expanduser()),
    _IdKind(r"(?P<place>\w+(?:\.\w+)*):(?P<name>[\w.]*)", _find_in_module, _module_file),
    _IdKind(r"(?P<place>)(?P<name>.*)", _find_by_name),
)


def _parse(env_id: str) -> tuple[_IdKind, str, str]:
    matches = ((kind, re.fullmatch(kind.pattern, env_id, re.DOTALL)) for kind in _ID_KINDS)
    return next((kind, match["place"], match["name"] or "") for kind, match in matches if match)


def _is_env_class(value: Any) -> bool:
    return isinstance(value, type) and Env in value.__mro__


def _check_kwargs(constructor: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> None:
    parameters = constructor_signature(constructor).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    params = getattr(constructor, "default_params", None)
    if not takes_any:
        suites.check_kwargs(label, kwargs, named, params if isinstance(params, Mapping) else ())
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in (*kwargs, "num_envs"):  # a vector env's
            raise UsageError(f"{label} needs the argument {name}. Set env.kwargs.{name}.")
