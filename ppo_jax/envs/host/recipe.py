"""How to make a copy of a Gymnasium env with its wrappers, here or in another process."""

import copy
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from ppo_jax import user_code
from ppo_jax.envs.host import masks, parallel_env, registered
from ppo_jax.envs.host.options import WithOptions
from ppo_jax.envs.host.registered import Registered
from ppo_jax.errors import UsageError, suggest

_ATARI = "gymnasium.wrappers:AtariPreprocessing"
_STACK = "gymnasium.wrappers:FrameStackObservation"
_WRAPPER_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"


@dataclass(frozen=True)
class Recipe:
    """
    Attributes:
        maker: Called with `kwargs`.
        address: The id by which another process finds `maker`; None if it cannot.
        wrappers: As in the setting `env.wrappers`, innermost first.
        params, lessons: `env.params`, and the params of each lesson.
    """

    maker: Callable[..., Any]
    address: str | None
    label: str
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Any]
    max_episode_steps: int | None
    params: Mapping[str, Any]
    lessons: Sequence[Mapping[str, Any]]

    @classmethod
    def of(
        cls,
        maker: Callable[..., Any],
        address: str | None,
        label: str,
        settings: Any,
        lessons: Sequence[Mapping[str, Any]] = (),
    ) -> "Recipe":
        """From the `env` section. An Atari game gains its preprocessing, unless the wrappers name it."""
        kwargs, wrappers = dict(settings.kwargs), list(settings.wrappers)
        names = [_parsed(entry)[0].rpartition(":")[2] for entry in wrappers]
        if isinstance(maker, Registered) and maker.is_atari and kwargs.get("obs_type") != "ram":
            skips = kwargs.setdefault("frameskip", 1) == 1
            if "AtariPreprocessing" not in names:
                standard = [{_ATARI: {"noop_max": 30, "frame_skip": 4 if skips else 1, "screen_size": 84}}]
                standard += [] if "FrameStackObservation" in names else [{_STACK: {"stack_size": 4}}]
                wrappers = [*standard, *wrappers]
        return cls(
            maker, address, label, kwargs, wrappers, settings.max_episode_steps, settings.params, lessons
        )

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "maker"}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Recipe":
        return cls(_located(data["address"]), **data)

    @property
    def _limit_is_inside(self) -> bool:
        """A registered limit is replaced. Atari's counts frames, where the setting counts steps."""
        return isinstance(self.maker, Registered) and not self.maker.is_atari

    def make(self, render_mode: str | None = None) -> gymnasium.Env:
        return self.wrap(self.make_bare(render_mode))

    def make_bare(self, render_mode: str | None = None) -> Any:
        """Whatever the maker returns."""
        kwargs = copy.deepcopy(dict(self.kwargs))  # an env may change what it is given
        if self.max_episode_steps and self._limit_is_inside:
            kwargs["max_episode_steps"] = self.max_episode_steps
        if render_mode and (isinstance(self.maker, Registered) or _takes(self.maker, "render_mode")):
            kwargs["render_mode"] = render_mode
        env = _explained(f"Making {self.label}", self.maker, **kwargs)
        modes = env.metadata.get("render_modes", ()) if _is_host_env(env) else ()
        if render_mode in modes and getattr(env.unwrapped, "render_mode", None) is None:
            env.unwrapped.render_mode = render_mode
        return env

    def wrap(self, env: Any) -> gymnasium.Env:
        for name, kwargs in map(_parsed, self.wrappers):
            env = _explained(f"The wrapper {name}", _located(name), env, **copy.deepcopy(kwargs))
            if not _is_host_env(env):
                raise UsageError(f"The wrapper {name} gives {type(env).__name__}, not a Gymnasium env.")
        if parallel_env.is_parallel(env):
            env = _explained(f"Resetting {self.label}", parallel_env.Parallel, env)
        if self.max_episode_steps and not self._limit_is_inside:
            env = gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)
        env = masks.with_mask_in_info(env)
        return WithOptions(env, self.params, self.lessons) if self.params or self.lessons else env


def _is_host_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) or parallel_env.is_parallel(env)


def _parsed(entry: Any) -> tuple[str, dict[str, Any]]:
    name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
    if not (isinstance(name, str) and re.fullmatch(_WRAPPER_NAME, name) and isinstance(kwargs, dict | None)):
        raise UsageError(
            f"env.wrappers has {entry!r}. Write pkg.mod:Name or {{pkg.mod:Name: {{argument: value}}}}, "
            "as in gymnasium.wrappers:FlattenObservation."
        )
    if name.rpartition(":")[0].endswith(".py"):
        raise UsageError(f"env.wrappers has {name}. Name a module, as in {name.replace('.py:', ':')}.")
    return name, kwargs or {}


def _located(address: str) -> Callable[..., Any]:
    if address.startswith(registered.PREFIX):
        return registered.find(address.removeprefix(registered.PREFIX))
    place, _, name = address.rpartition(":")
    is_file = place.endswith(".py")
    module = user_code.import_file(Path(place).expanduser()) if is_file else user_code.import_module(place)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(f"{place} has no {name}. {suggest(name, public)}") from None


def _takes(maker: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(maker).parameters


def _explained(doing: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(user_code.explain(doing, error)) from error
