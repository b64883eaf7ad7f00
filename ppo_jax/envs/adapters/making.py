"""Makes a vector env from its settings, and chooses its adapter."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registered
from ppo_jax.envs.adapters import atari
from ppo_jax.envs.adapters.torch import RslRlEnv, TorchAdapter, first_tensor
from ppo_jax.envs.adapters.vector import (
    MAX_SEED,
    GymnasiumVectorAdapter,
    Origin,
    VecEnvAdapter,
    VectorAdapter,
)
from ppo_jax.envs.factory import (
    EnvFactory,
    call_user_code,
    is_rsl_rl_env,
    is_vec_env,
    is_vector_env,
    needs_num_envs,
)
from ppo_jax.envs.simulators import Instance, SimulatorId
from ppo_jax.errors import UsageError, suggest

# The arguments of a library's vector env that the run decides, and the setting that does.
_SET_ELSEWHERE = {"num_envs": "env.num_envs", "batch_size": "env.num_envs", "seed": "seed"}
_FIXED_FOR_ALE = ("autoreset_mode", "life_loss_info", "continuous")


def construct(factory: EnvFactory, num_envs: int, seed: int, render_mode: str | None) -> Any:
    """Calls any env's constructor, with the size and the seed if it takes them."""
    constructor = factory.constructor
    if isinstance(constructor, SimulatorId):
        passes_on = constructor.prefix == "gymnasium-vector"  # all but `num_envs`, to the env itself
        for name in factory.kwargs.keys() & (["num_envs"] if passes_on else _SET_ELSEWHERE):
            raise UsageError(
                f"env.kwargs.{name} cannot be set for {factory.label}. Set {_SET_ELSEWHERE[name]}."
            )
        factory = dataclasses.replace(factory, constructor=_library_constructor(constructor, num_envs, seed))
    elif needs_num_envs(constructor):
        factory = dataclasses.replace(factory, kwargs={"num_envs": num_envs, **factory.kwargs})
    return factory.construct(render_mode)


def open_vector_env(
    env: Any, factory: EnvFactory, settings: EnvConfig, seed: int, render_mode: str | None
) -> VectorAdapter:
    """Wraps and adapts what `construct` gave. If that fails, it closes an env that is not the user's own."""

    def make(num_envs: int, seed: int) -> Any:
        return _wrapped(construct(factory, num_envs, seed, render_mode), factory)

    origin = Origin(factory, settings, None if isinstance(factory.constructor, Instance) else make, _adapt)
    try:
        refuse_settings_of_episodes(factory, settings)
        return _adapt(_wrapped(env, factory), origin, seed)
    except BaseException:
        if origin.make and hasattr(env, "close"):
            env.close()
        raise


def refuse_settings_of_episodes(factory: EnvFactory, settings: EnvConfig) -> None:
    """Raises UsageError for settings that cannot reach an env which starts and ends its own episodes."""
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


def _wrapped(env: Any, factory: EnvFactory) -> Any:
    env = factory.with_wrappers(env, is_vector_env)
    return call_user_code(f"Observing {factory.label}", RslRlEnv, env) if is_rsl_rl_env(env) else env


def _adapt(env: Any, origin: Origin, seed: int) -> VectorAdapter:
    if is_vec_env(env):
        return VecEnvAdapter(env, origin, seed)
    if hasattr(env.unwrapped, "all_env_ids"):
        return atari.EnvPoolAdapter(env, origin, seed)
    if type(env.unwrapped).__name__ == "AtariVectorEnv":
        return atari.AleAdapter(env, origin, seed)
    if "torch" in sys.modules:  # only its observations show whether it works with tensors
        first = call_user_code(f"Resetting {origin.factory.label}", env.reset, seed=seed % MAX_SEED)
        if (tensor := first_tensor(first[0] if isinstance(first, tuple) else None)) is not None:
            return TorchAdapter(env, origin, seed, tensor.device)
    return GymnasiumVectorAdapter(env, origin, seed)


def _library_constructor(env_id: SimulatorId, num_envs: int, seed: int) -> Callable[..., Any]:
    if env_id.prefix == "ale-vector":
        return lambda **kwargs: _make_ale(env_id.name, num_envs, kwargs)
    if env_id.prefix == "gymnasium-vector":
        found = registered.find(env_id.name)
        if found.is_atari:  # whose vector env cannot draw
            return lambda **kwargs: gymnasium.make_vec(found.spec, num_envs, **kwargs)
        return lambda render_mode=None, **kwargs: gymnasium.make_vec(
            found.spec, num_envs, **kwargs, **{"render_mode": render_mode} if render_mode else {}
        )

    import envpool

    if env_id.name not in (names := envpool.list_all_envs()):
        hint = suggest(env_id.name, names)
        hint = hint if hint.startswith("Did") else "envpool.list_all_envs() lists those that there are."
        raise UsageError(f"EnvPool has no env {env_id.name}. {hint}")
    sizes = {"num_envs": num_envs, "batch_size": num_envs, "seed": seed % MAX_SEED}
    return lambda **kwargs: envpool.make(env_id.name, "gymnasium", **sizes, **kwargs)


def _make_ale(game: str, num_envs: int, kwargs: dict[str, Any]) -> Any:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    rom = atari.rom_of(game, ale_py.roms.get_all_rom_ids())
    for name in kwargs.keys() & _FIXED_FOR_ALE:
        raise UsageError(f"env.kwargs.{name} cannot be set for ale-vector:{game}. Leave it out.")
    env = ale_py.AtariVectorEnv(rom, num_envs, **kwargs | atari.RAW)
    env.spec = EnvSpec(rom, kwargs={"episodic_life": True, **kwargs, atari.IS_RAW: True})
    return env
