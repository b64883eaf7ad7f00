"""An env, built and checked, as the trainer sees it whatever its kind."""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs import registry
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.digest import digest_tree
from ppo_jax.envs.host.recipe import Recipe
from ppo_jax.envs.joint import joined
from ppo_jax.envs.lessons import LESSON, Taught
from ppo_jax.envs.lineup import Lineup
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.protocol import Env
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.errors import UsageError
from ppo_jax.training.host_world import HostWorld
from ppo_jax.training.program import JaxProgram, Program, Setup


@dataclass(frozen=True)
class EnvSource:
    """The env that a `Trainer` was given.

    Attributes:
        given: What was passed in Python, unless that was an id.
        settings: What it stands for in the `env` section.
        name: For an env that has no id.
    """

    given: Any = None
    settings: Mapping[str, Any] | None = None
    name: str | None = None

    @classmethod
    def of(cls, env: Any) -> "EnvSource":
        if env is None or isinstance(env, str):
            return cls(settings={"id": env} if env else None)
        if isinstance(env, type) and issubclass(env, Env):
            raise UsageError(f"The env is the class {env.__name__}. Pass an instance: {env.__name__}().")
        if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise UsageError(
                f"The env is {env}, and training makes its own copies. "
                "Pass its id, or a function that makes one env: lambda: gymnasium.make(...)."
            )
        if not isinstance(env, Env):
            if not callable(env):
                raise UsageError(
                    f"The env is a {type(env).__name__}. "
                    "Pass a ppo_jax.Env, an env's id, or a function that makes a Gymnasium env."
                )
            env_id = registry.id_of(env)
            return cls(env, {"id": env_id}, None if env_id else _name_of(env))
        env_id, kwargs = registry.describe_env(env)
        return cls(env, {"id": env_id, "kwargs": kwargs}, None if env_id else type(env).__name__)

    def label(self, config: Config) -> str | None:
        return self.name or (config.env.id and registry.env_name(config.env.id))

    def code_digest(self, config: Config) -> str | None:
        """Of the user's own code for the env, as far as it can be seen."""
        if self.name is None:
            return config.env.id and registry.code_digest(config.env.id)
        # A notebook keeps the source of functions, but not of classes.
        functions = [self.given, *(f for _, f in inspect.getmembers(type(self.given), inspect.isfunction))]
        body: list[ast.stmt] = []
        for function in functions:
            if inspect.isfunction(function) and not function.__module__.startswith("ppo_jax."):
                with contextlib.suppress(OSError, SyntaxError):
                    body += ast.parse(textwrap.dedent(inspect.getsource(function))).body
        return digest_tree(ast.Module(body, []))


def _name_of(maker: Any) -> str:
    maker = getattr(maker, "func", maker)  # of a functools.partial
    return getattr(maker, "__name__", type(maker).__name__).strip("<>")


class World(Protocol):
    """Attributes are as in `VectorEnv`, and `params` is what the env's functions are given."""

    on_host: bool
    lineup: Lineup
    max_episode_steps: int | None
    state_bytes: int
    step_operations: int
    params: Mapping[str, Any]

    def facts(self) -> dict[str, Any]:
        """What a model's metadata says of the env beside its id, as strict JSON."""

    def program(self, setup: Setup) -> Program: ...


def open_world(source: EnvSource, config: Config) -> World:
    settings, given, lessons = config.env, source.given, [lesson.params for lesson in config.curriculum]
    if isinstance(given, Env):
        registry.refuse_wrappers(type(given).__name__, settings.wrappers)
        return JaxWorld(joined(given), config)
    if given is None:
        recipe = registry.recipe(settings, lessons)
    else:
        recipe = Recipe.of(given, settings.id, str(source.label(config)), settings, lessons)
    env = registry.build(recipe)
    if isinstance(env, Env):
        return JaxWorld(env, config)
    if config.self_play:
        env.close()
        raise UsageError(
            f"self_play needs a JAX env, and {recipe.label} steps on the host. Leave self_play out."
        )
    return HostWorld(recipe, env, settings, in_python=given is not None)


class JaxWorld:
    on_host = False

    def __init__(self, env: Env, config: Config) -> None:
        self.params: Mapping[str, Any] = resolve_params(env, config.env.params)
        quick_check(env, self.params)
        self.vector = self.fixed = vector = VectorEnv(env, self.params, config.env.max_episode_steps)
        if config.curriculum:
            taught, params = Taught(env, config.curriculum, self.params), {**self.params, LESSON: np.int32(0)}
            self.vector = VectorEnv(taught, params, config.env.max_episode_steps)
        self.lineup = vector.lineup
        self.max_episode_steps = vector.max_episode_steps
        self.state_bytes, self.step_operations = vector.state_bytes, vector.step_operations

    def facts(self) -> dict[str, Any]:
        dt = self.fixed.env.dt
        return {
            "env_params": {name: _plain(value) for name, value in self.params.items()},
            "dt": None if dt is None else float(dt),
            "max_episode_steps": None if self.max_episode_steps is None else int(self.max_episode_steps),
        }

    def program(self, setup: Setup) -> Program:
        return JaxProgram(setup, self.vector, self.fixed)


def _plain(value: np.ndarray) -> Any:
    """With the fewest digits that give the same float32, and infinity as text."""
    if value.ndim:
        return [_plain(item) for item in value]
    if value.dtype.kind != "f":
        return value.item()
    return float(str(value)) if np.isfinite(value) else str(value)
