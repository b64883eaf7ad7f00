"""This module builds the env of a run that may be batched, which only making it can show."""

import dataclasses
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import gymnasium

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched import vector
from ppo_jax.envs.batched.base import BatchedEnv
from ppo_jax.envs.batched.exclusive import ExclusiveAdapter
from ppo_jax.envs.batched.game import EDITOR
from ppo_jax.envs.factory import EnvFactory, call_user_code
from ppo_jax.envs.host import registered
from ppo_jax.errors import UsageError, suggest

if TYPE_CHECKING:
    from ppo_jax.envs.base import Env

DEFAULT_NUM_ENVS = 16
GAMES = ("unity", "godot")
PREFIXES = (*GAMES, "gymnasium-vector", "ale-vector", "envpool")

# By prefix: the module that it needs, and the extra that installs it.
_EXTRAS = {"unity": ("grpc", "unity"), "ale-vector": ("ale_py", "atari"), "envpool": ("envpool", "envpool")}


@dataclass(frozen=True)
class BatchedId:
    """A BatchedId is an `env.id` with one of `PREFIXES`. It stands where a factory has its constructor."""

    prefix: str
    name: str

    def __call__(self, **kwargs: Any) -> Any:
        raise vector.NotSingle(f"{self.prefix}:{PureWindowsPath(self.name).name}")


def is_game(env_id: str | None) -> bool:
    return str(env_id).partition(":")[0] in GAMES


def is_editor(env_id: str | None) -> bool:
    return is_game(env_id) and str(env_id).partition(":")[2] == EDITOR


def make_any(factory: EnvFactory, settings: EnvConfig, seed: int) -> "Env | gymnasium.Env | BatchedEnv":
    """Builds an env of any kind, and builds it once. `seed` is for a batched one."""
    constructor, num_envs = factory.constructor, settings.num_envs or DEFAULT_NUM_ENVS
    if isinstance(constructor, BatchedId):
        _require_extra(constructor.prefix, factory.label)
        if constructor.prefix in GAMES:
            return _launch_game(constructor, factory, settings, seed)
        _refuse_unused_settings(factory, settings)
        if constructor.prefix == "ale-vector":
            return _make_atari(constructor.name, factory, settings, num_envs, seed)
        factory = dataclasses.replace(factory, constructor=_vector_constructor(constructor, num_envs, seed))
    elif vector.needs_num_envs(constructor):
        factory = dataclasses.replace(factory, kwargs={"num_envs": num_envs, **factory.kwargs})
    env = factory.construct()
    if vector.adapter_for(env):
        return _adapt_vector_env(env, factory, settings, seed)
    env = factory.wrap(env)
    if not settings.exclusive:
        return env
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"env.exclusive is for a Gymnasium env, and {factory.label} is a JAX env.")
    return ExclusiveAdapter(env, factory.label, settings, seed)


def _require_extra(prefix: str, label: str) -> None:
    module, extra = _EXTRAS.get(prefix, ("gymnasium", ""))
    if not importlib.util.find_spec(module):
        raise UsageError(
            f"{label} needs a package that is not installed. Run: pip install 'ppo-jax[{extra}]'"
        )


def _launch_game(game: BatchedId, factory: EnvFactory, settings: EnvConfig, seed: int) -> BatchedEnv:
    from ppo_jax.envs.batched.godot.env import GodotEnv

    for name in ("wrappers", "max_episode_steps", *(["metrics"] if game.prefix == "unity" else [])):
        if getattr(settings, name):
            raise UsageError(f"env.{name} cannot reach a game, which decides that itself. Leave it out.")
    if game.prefix == "godot":
        _refuse_unused_settings(factory, settings)
        return GodotEnv(game.name, factory.label, settings, seed)

    from ppo_jax.envs.batched.unity.env import UnityEnv

    return UnityEnv(game.name, factory.label, settings, seed, factory.lessons)


def _make_atari(game: str, factory: EnvFactory, settings: EnvConfig, num_envs: int, seed: int) -> BatchedEnv:
    from ppo_jax.envs.batched.atari import AtariAdapter

    if settings.wrappers or settings.metrics:
        raise UsageError(f"{factory.label} takes neither env.wrappers nor env.metrics. Leave them out.")
    return call_user_code(
        f"Making {factory.label}", AtariAdapter, game, factory.label, settings, num_envs, seed
    )


def _vector_constructor(env_id: BatchedId, num_envs: int, seed: int) -> Callable[..., Any]:
    if env_id.prefix == "gymnasium-vector":
        spec = registered.find(env_id.name).spec
        return lambda **kwargs: gymnasium.make_vec(spec, num_envs, **kwargs)

    import envpool

    if env_id.name not in envpool.list_all_envs():
        raise UsageError(
            f"EnvPool has no env {env_id.name}. {_nearest(env_id.name, envpool.list_all_envs())}"
        )
    sizes = {"num_envs": num_envs, "batch_size": num_envs, "seed": seed % 2**30}
    return lambda **kwargs: envpool.make(env_id.name, "gymnasium", **sizes, **kwargs)


def _nearest(name: str, names: list[str]) -> str:
    hint = suggest(name, names)
    return hint if hint.startswith("Did") else "envpool.list_all_envs() lists those that there are."


def _adapt_vector_env(env: Any, factory: EnvFactory, settings: EnvConfig, seed: int) -> BatchedEnv:
    closes_env = not isinstance(factory.constructor, Instance)
    try:
        _refuse_unused_settings(factory, settings)
        env = factory.with_wrappers(env, lambda wrapped: vector.adapter_for(wrapped) is not None)
        vector.refuse_normalizers(env, factory.label)
        adapter = vector.adapter_for(env)
        assert adapter
        return adapter(env, factory.label, settings, seed, closes_env)
    except BaseException:
        if closes_env:
            env.close()
        raise


def _refuse_unused_settings(factory: EnvFactory, settings: EnvConfig) -> None:
    if factory.params or factory.lessons:
        raise UsageError(
            f"{factory.label} starts its own episodes, so env.params, eval.params and a curriculum cannot "
            "reach it. Leave them out, and give constants in env.kwargs."
        )
    if settings.max_episode_steps:
        raise UsageError(
            f"{factory.label} ends its own episodes, so env.max_episode_steps cannot reach it. Give it the "
            "limit where it is made, as in env.kwargs.max_episode_steps."
        )


@dataclass(frozen=True)
class Instance:
    """An Instance is a vector env that the user has made. It stands where a factory has its constructor."""

    env: Any

    def __call__(self) -> Any:
        return self.env
