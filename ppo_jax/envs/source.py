"""Identifies an env that was passed in Python, so that a run can record it and build it again."""

import ast
import contextlib
import inspect
import json
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs import registry
from ppo_jax.envs.base import Env
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.digest import digest_tree
from ppo_jax.envs.factory import EnvFactory, is_vector_env
from ppo_jax.envs.simulators import Instance
from ppo_jax.errors import UsageError
from ppo_jax.utils import imports

if TYPE_CHECKING:
    from ppo_jax.envs.identity.examiner import Examiner


@dataclass(frozen=True)
class EnvSource:
    """The `env` argument of a `Trainer`. The default stands for the config's `env.id`.

    Attributes:
        python_env: The JAX env or the constructor that was passed, unless an id was.
        settings: The keys of the `env` section that the argument stands for.
        name: The name of an env that has no id, since no other process could import it.
        examiners: What has been found out about its task, by the settings that this depends on.
    """

    python_env: Any = None
    settings: Mapping[str, Any] | None = None
    name: str | None = None
    examiners: dict[tuple[str, str], "Examiner"] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, env: Any) -> "EnvSource":
        if isinstance(env, EnvSource):
            return env
        if env is None or isinstance(env, str):
            return cls(settings={"id": env} if env else None)
        if isinstance(env, type) and issubclass(env, Env):
            raise UsageError(f"The env is the class {env.__name__}. Pass an instance: {env.__name__}().")
        if is_vector_env(env):
            name = getattr(getattr(env, "spec", None), "id", type(env).__name__)
            return cls(Instance(env), {"id": None}, name)
        if isinstance(env, gymnasium.Env):
            raise UsageError(
                f"The env is {env}, and training makes its own copies. "
                "Pass its id, or a function that makes one env: lambda: gymnasium.make(...). "
                "If only one copy can exist, pass a function that returns it, and set env.exclusive."
            )
        if isinstance(env, Env):
            env_id, kwargs = describe_env(env)
            return cls(env, {"id": env_id, "kwargs": kwargs}, None if env_id else type(env).__name__)
        if not callable(env):
            raise UsageError(
                f"The env is a {type(env).__name__}. "
                "Pass a ppo_jax.Env, an env's id, or a function that makes a Gymnasium env."
            )
        env_id, function = _id_of(env), getattr(env, "func", env)  # of a functools.partial
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        return cls(env, {"id": env_id}, None if env_id else name)

    def factory(self, config: Config) -> EnvFactory:
        lessons = [lesson.params for lesson in config.curriculum]
        lessons += [config.eval.params] if config.eval.params else []  # for evaluations, after the real ones
        return registry.env_factory(config.env, lessons, self.python_env, self.name)

    def label(self, config: Config) -> str | None:
        """Returns the env's name in messages and in a model's metadata."""
        return self.name or (config.env.id and registry.env_name(config.env.id))

    def is_stock(self, config: Config) -> bool:
        """Returns whether the env has no code or file of the user's, so that the settings say it all."""
        settings = config.env
        return not (
            self.python_env is not None
            or any("gymnasium.wrappers" not in str(x) for x in settings.wrappers)
            or any(isinstance(x, str) and os.path.isfile(x) for x in settings.kwargs.values())
        ) and registry.is_library_env(settings.id)

    def code_digest(self, config: Config) -> str | None:
        """Returns a hash of the env's own file or functions, which is part of a default directory's name."""
        if self.name is None:
            return config.env.id and code_digest(config.env.id)
        # A notebook keeps the source of functions, but not of classes.
        methods = (method for _, method in inspect.getmembers(type(self.python_env), inspect.isfunction))
        body: list[ast.stmt] = []
        for function in (self.python_env, *methods):
            if inspect.isfunction(function) and not function.__module__.startswith("ppo_jax."):
                with contextlib.suppress(OSError, SyntaxError):
                    body += ast.parse(textwrap.dedent(inspect.getsource(function))).body
        return digest_tree(ast.Module(body, []))


def code_digest(env_id: str) -> str | None:
    """Returns a hash of the parsed code of the user's env file, or None for a built-in or installed env."""
    if (path := registry.source_file(env_id)) is None:
        return None
    source = imports.read_source(path, "env.id")
    try:
        return digest_tree(ast.parse(source, path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(imports.explain(f"Reading {path}", error)) from None


def describe_env(env: Env) -> tuple[str | None, dict[str, Any]]:
    """Returns the id and kwargs from which `registry.make_env` rebuilds an instance.

    The id is None if another process could not: the class is local or from a notebook, or an argument
    is not JSON. The kwargs then hold the arguments that are. Tuples come back as lists.
    """
    args, keywords = env._constructed_with
    parameters = registry.constructor_signature(type(env)).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        names = []
    arguments = [*zip(names, args, strict=False), *keywords.items()]
    kwargs = {
        name: json.loads(json.dumps(x, default=lambda x: x.item())) for name, x in arguments if _is_json(x)
    }
    complete = len(kwargs) == len(args) + len(keywords)
    return (_id_of(type(env)) if complete else None), kwargs


def _is_json(value: Any) -> bool:
    """Returns whether JSON gives a value back, apart from tuples and numpy's scalars. No subclass does."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return type(value) in (type(None), bool, int, str) or (type(value) is float and np.isfinite(value))


def _id_of(constructor: Any) -> str | None:
    """Returns the id of a class or a function, or None if another process could not import it."""
    for env_id, built_in in BUILT_IN.items():
        if constructor is built_in:
            return env_id
    return imports.address_of(constructor)
