"""Builds an env from its constructor and wrappers. Worker processes import it, so it does not import jax."""

import contextlib
import contextvars
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium

from ppo_jax.envs import registered
from ppo_jax.envs.adapters import atari_wrappers, pettingzoo
from ppo_jax.envs.adapters.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.checks import NEW_INTERFACE
from ppo_jax.envs.identity import paths
from ppo_jax.envs.registered import Registered
from ppo_jax.errors import UsageError
from ppo_jax.utils import imports, variables

if TYPE_CHECKING:
    from ppo_jax.config.schema import EnvConfig
    from ppo_jax.envs.base import Env

WHAT_TO_NAME = "Name a subclass of ppo_jax.Env or gymnasium.Env, or a function that returns an instance."

_ATARI = "gymnasium.wrappers:AtariPreprocessing"
_STACK = "gymnasium.wrappers:FrameStackObservation"
_WRAPPER_NAME = r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*"

_note_env = contextvars.ContextVar[Callable[[object], None] | None]("note_env", default=None)


@dataclass(frozen=True)
class EnvFactory:
    """Builds copies of one env, JAX or host, in this process or another.

    `registry.env_factory` makes one from the settings. It holds each `${NAME}` as it was written.

    Attributes:
        constructor: Called with `kwargs`, it returns the env without wrappers.
        address: The id by which another process finds `constructor`; None if it cannot.
        label: The env's name in messages.
        wrappers: As in the setting `env.wrappers`, innermost first.
        params, lessons: `env.params`, and the params of each lesson of the curriculum.
        with_state: A PettingZoo env reports its `state()`, which only the group critic reads.
    """

    constructor: Callable[..., Any]
    address: str | None
    label: str
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Any]
    max_episode_steps: int | None
    params: Mapping[str, Any]
    lessons: Sequence[Mapping[str, Any]]
    with_state: bool = False

    @classmethod
    def of(
        cls,
        constructor: Callable[..., Any],
        address: str | None,
        label: str,
        settings: "EnvConfig",
        lessons: Sequence[Mapping[str, Any]] = (),
    ) -> "EnvFactory":
        """Reads the `env` section. An Atari game gains its preprocessing, unless the wrappers name it."""
        kwargs, wrappers = dict(settings.kwargs), list(settings.wrappers)
        names = [_parse_wrapper(entry)[0].rpartition(":")[2] for entry in wrappers]
        if isinstance(constructor, Registered) and constructor.is_atari and kwargs.get("obs_type") != "ram":
            skips = kwargs.setdefault("frameskip", 1) == 1
            if "AtariPreprocessing" not in names:
                standard: list[Any] = [
                    {_ATARI: {"noop_max": 30, "frame_skip": 4 if skips else 1, "screen_size": 84}}
                ]
                standard += [] if "FrameStackObservation" in names else [{_STACK: {"stack_size": 4}}]
                wrappers = [*standard, *wrappers]
        limit = settings.max_episode_steps
        return cls(constructor, address, label, kwargs, wrappers, limit, settings.params, lessons)

    def to_json(self) -> dict[str, Any]:
        """Returns what `from_json` needs in a worker process."""
        fields = {name: value for name, value in vars(self).items() if name != "constructor"}
        return fields | {"journals": paths.journaled_runs()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "EnvFactory":
        data = dict(data)
        paths.join_journals(data.pop("journals"))
        if (address := data["address"]).startswith(registered.PREFIX):
            return cls(registered.find(address.removeprefix(registered.PREFIX)), **data)
        return cls(imports.resolve(address, "env.id"), **data)

    def make(self, render_mode: str | None = None) -> "Env | gymnasium.Env":
        """Builds the env. One with several agents comes as its joint agent: see `multi_agent`.

        A host env comes in its wrappers, with its time limit and its params. A JAX env takes those from
        `EnvBatch`, and has no `render_mode`.
        """
        env = None if needs_num_envs(self.constructor) else self.construct(render_mode)
        if env is None or is_vector_env(env):
            getattr(env, "close", lambda: None)()
            raise UsageError(f"{self.label} is a vector env, and this needs a single one.")
        return self.wrap(env)

    def wrapper_addresses(self) -> list[str]:
        return [_parse_wrapper(entry)[0] for entry in self.wrappers]

    def wrapper_names(self) -> list[Any]:
        """Returns `wrappers` without their files' directories, for models that others get."""
        parsed = [
            (imports.without_directory(name), kwargs) for name, kwargs in map(_parse_wrapper, self.wrappers)
        ]
        return [{name: kwargs} if kwargs else name for name, kwargs in parsed]

    def wrap(self, env: Any) -> "Env | gymnasium.Env":
        """Does the rest of `make` for what `construct` returned."""
        return self._wrap_host_env(env) if _is_host_env(env) else self._wrap_jax_env(env)

    def make_host_env(self) -> gymnasium.Env:
        """Builds another copy of an env that `make` has shown to be a host env."""
        env = self.make()
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f"{self.label} gave a Gymnasium env at first, and a JAX env now. Give one kind.")
        return env

    @property
    def _replaces_registered_limit(self) -> bool:
        """Atari's registered limit stays, since it counts frames, where the setting counts steps."""
        return isinstance(self.constructor, Registered) and not self.constructor.is_atari

    def construct(self, render_mode: str | None = None) -> Any:
        """Calls the constructor, and returns whatever it gives."""
        constructor = self.constructor
        kwargs = variables.expanded(self.kwargs, "env.kwargs")  # a copy, which the env may change
        if self.max_episode_steps and self._replaces_registered_limit:
            kwargs["max_episode_steps"] = self.max_episode_steps
        if render_mode and (
            isinstance(constructor, Registered) or "render_mode" in inspect.signature(constructor).parameters
        ):
            kwargs["render_mode"] = render_mode
        env = call_user_code(f"Making {self.label}", constructor, **kwargs)
        if note := _note_env.get():
            note(env)
        modes = getattr(env, "metadata", {}).get("render_modes", ()) if _is_host_env(env) else ()
        if render_mode in modes and getattr(env.unwrapped, "render_mode", None) is None:
            env.unwrapped.render_mode = render_mode
        is_atari = isinstance(constructor, Registered) and constructor.is_atari
        if is_atari and kwargs.get("frameskip") == 1 and not kwargs.get("continuous"):
            return atari_wrappers.QuickReset(env)
        return env

    def with_wrappers(self, env: Any, is_valid: Callable[[Any], bool]) -> Any:
        """Returns a host env in `wrappers`. `is_valid` says whether what a wrapper gave is of its kind."""
        for name, kwargs in map(_parse_wrapper, self.wrappers):
            wrapper = imports.resolve(name, "env.wrappers")
            is_for_one_env = isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)
            if is_for_one_env and is_vector_env(env) and not isinstance(env, gymnasium.Env):
                raise UsageError(
                    f"{name} wraps a single env, and {self.label} is a vector env. Name a vector wrapper, as "
                    "from gymnasium.wrappers.vector, or wrap each env where it is made."
                )
            kwargs = variables.expanded(kwargs, f"env.wrappers.{name.rpartition(':')[2]}")
            env = call_user_code(f"The wrapper {name}", wrapper, env, **kwargs)
            if not is_valid(env):
                raise UsageError(f"The wrapper {name} gives {type(env).__name__}, not a Gymnasium env.")
        return env

    def _wrap_host_env(self, env: Any) -> gymnasium.Env:
        env = self.with_wrappers(env, _is_host_env)
        if pettingzoo.is_env(env):
            env = call_user_code(f"Resetting {self.label}", pettingzoo.JointEnv, env, self.with_state)
        if self.max_episode_steps and not self._replaces_registered_limit:
            env = gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)
        params = variables.expanded(self.params, "env.params")
        lessons = [variables.expanded(lesson, "params") for lesson in self.lessons]
        return ResetOptionsWrapper(env, params, lessons) if params or lessons else env

    def _wrap_jax_env(self, env: Any) -> "Env":
        from ppo_jax.envs.base import Env
        from ppo_jax.envs.classic import BUILT_IN
        from ppo_jax.envs.joint_agent import as_single_agent

        label = self.label
        if any(base.__module__ == "gym.core" for base in type(env).__mro__):
            raise UsageError(
                f"{label} is an env of old Gym. Subclass gymnasium.Env instead. {NEW_INTERFACE}."
            )
        if not isinstance(env, Env):
            raise UsageError(f"{label} gives {type(env).__name__}, which is not an env. {WHAT_TO_NAME}")
        if self.wrappers:
            hint = f"Write env.id=gymnasium:{label}, or leave" if label in BUILT_IN else "Leave"
            raise UsageError(
                f"env.wrappers is for Gymnasium envs, and {label} is a JAX env. {hint} them out."
            )
        return as_single_agent(env)


@contextlib.contextmanager
def noting_envs(note: Callable[[object], None]) -> Iterator[None]:
    """Calls `note` with whatever a constructor gives in the block."""
    token = _note_env.set(note)
    try:
        yield
    finally:
        _note_env.reset(token)


def is_vec_env(env: object) -> bool:
    """Returns whether it is a `VecEnv` of Stable-Baselines3."""
    return any(base.__name__ == "VecEnv" for base in type(env).__mro__) and not is_rsl_rl_env(env)


def is_rsl_rl_env(env: object) -> bool:
    return hasattr(type(env), "get_observations") and hasattr(env, "num_actions")


def is_vector_env(env: object) -> bool:
    """Returns whether it is a vector env of any kind. Isaac Lab's are `gymnasium.Env`s."""
    if not isinstance(env, gymnasium.Env):
        return isinstance(env, gymnasium.vector.VectorEnv) or is_vec_env(env) or is_rsl_rl_env(env)
    inner = env.unwrapped
    if not (hasattr(inner, "num_envs") and hasattr(inner, "single_action_space")):
        return is_rsl_rl_env(env)
    # A wrapper may make a single env of a batch of one.
    is_batched = getattr(env, "action_space", None) != inner.single_action_space
    return is_batched or getattr(inner, "is_vector_env", False)


def needs_num_envs(constructor: Callable[..., Any]) -> bool:
    """Returns whether a constructor makes a vector env of a size that it must be told."""
    if not (isinstance(constructor, type) or inspect.isfunction(constructor)):
        return False
    is_vector_class = isinstance(constructor, type) and issubclass(constructor, gymnasium.vector.VectorEnv)
    function = constructor.__init__ if isinstance(constructor, type) else constructor  # type: ignore[misc]
    parameter = inspect.signature(function).parameters.get("num_envs")
    return parameter is not None and (is_vector_class or parameter.default is parameter.empty)


def _is_host_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) or pettingzoo.is_env(env)


def _parse_wrapper(entry: Any) -> tuple[str, dict[str, Any]]:
    """Returns the address and the keyword arguments of an entry of `env.wrappers`."""
    name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
    if not (isinstance(name, str) and re.fullmatch(_WRAPPER_NAME, name) and isinstance(kwargs, dict | None)):
        raise UsageError(
            f"env.wrappers has {entry!r}. Write file.py:Name, pkg.mod:Name or {{pkg.mod:Name: "
            f"{{argument: value}}}}, as in gymnasium.wrappers:FlattenObservation."
        )
    return name, kwargs or {}


def call_user_code(doing: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the user's code, and turns its failure into a `UsageError` that points at the line."""
    try:
        return function(*args, **kwargs)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(imports.explain(doing, error)) from error
