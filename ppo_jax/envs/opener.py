"""Opens any env from its settings, for training or to be played.

A user's function may return a JAX env, a single env or a vector env, so the kind is known only after calling
it. No other module tells them apart.
"""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, overload

import gymnasium
import numpy as np

from ppo_jax.config.schema import Config, EnvConfig
from ppo_jax.envs import simulators
from ppo_jax.envs.adapters import making
from ppo_jax.envs.adapters.copies.describe import describe
from ppo_jax.envs.adapters.copies.env import OneCopy
from ppo_jax.envs.adapters.copies.many import ManyCopies
from ppo_jax.envs.adapters.copies.probe import probe
from ppo_jax.envs.adapters.game import FIRST_STEPS, GameEnv
from ppo_jax.envs.adapters.jax import JaxAdapter
from ppo_jax.envs.base import Env
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.episode_rules import with_declared_limit
from ppo_jax.envs.factory import EnvFactory, is_vector_env
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.random import RandomPlay
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import env_factory
from ppo_jax.envs.simulators import SimulatorId
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import imports, variables
from ppo_jax.utils.console import warn
from ppo_jax.utils.kept import Kept

MAX_COPIES = 4096  # of a single env, each of which is a Python object that steps by itself
_DEFAULT_VECTOR_SIZE = 16
# By prefix: the extra that it needs, and the module which that installs.
_EXTRAS = {"unity": ("unity", "grpc"), "ale-vector": ("atari", "ale_py"), "envpool": ("envpool", "envpool")}
_STEPS_TO_WAIT = 2000  # for a game's behavior that is wanted


@dataclass(frozen=True)
class ForTraining:
    """Asks for the env of a run.

    Attributes:
        step, behaviors: Those of the checkpoint that the run continues. A game's need not appear at once.
        kept: What earlier starts have found out about this very env.
        launches: False if only the settings are to be checked. A game is then not launched, so its `info` has
            no behaviors but the stored ones.
        group_room: That checkpoint's, for each of a game's behaviors that has had groups.
    """

    config: Config
    source: EnvSource = field(default_factory=EnvSource)
    step: int = 0
    behaviors: Mapping[str, BehaviorSpec] = field(default_factory=dict)
    kept: Kept = field(default_factory=lambda: Kept(None))
    launches: bool = True
    group_room: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ForPlaying:
    """Asks for an env in which a model plays episodes. It is always a `HostEnv`.

    Attributes:
        seed: For an env that takes one as it starts.
        num_envs: How many episodes may be played side by side.
        renders: Pictures will be asked for, if the env has a renderer.
        eval_params: Constants or samplers for each episode, on top of `env.params`.
        behavior: One that a game is given time to show.
        in_worker: A single env steps in a process of its own, whose crash is then a fault.
    """

    seed: int = 0
    num_envs: int = 1
    renders: bool = False
    eval_params: Mapping[str, Any] = field(default_factory=dict)
    behavior: str | None = None
    in_worker: bool = False


@overload
def open_env(settings: EnvConfig, purpose: ForTraining) -> JaxEnv | HostEnv: ...
@overload
def open_env(settings: EnvConfig, purpose: ForPlaying) -> HostEnv: ...
def open_env(settings: EnvConfig, purpose: ForTraining | ForPlaying) -> JaxEnv | HostEnv:
    """Makes the env and checks it. The caller closes it."""
    size, render_mode = settings.num_envs or _DEFAULT_VECTOR_SIZE, None
    if isinstance(purpose, ForTraining):
        factory = replace(purpose.source.factory(purpose.config), with_state=_may_read_state(purpose.config))
        seed = training_seed(purpose.config.seed, purpose.step)
    else:
        factory = env_factory(settings, [purpose.eval_params] if purpose.eval_params else [])
        seed = purpose.seed
        size, render_mode = min(size, purpose.num_envs), "rgb_array" if purpose.renders else None
    if isinstance(env_id := factory.constructor, SimulatorId):
        if env_id.prefix in _EXTRAS:
            imports.require_extra(factory.label, *_EXTRAS[env_id.prefix])
        if env_id.prefix in simulators.GAMES:
            return _open_game(_make_game(env_id, factory, settings), seed, purpose)
    # Only an env shows whether it can be drawn, so it is made again for that, unless it exists only once.
    env = making.construct(factory, size, seed, render_mode if settings.exclusive else None)
    if render_mode and not settings.exclusive and _can_be_drawn(env):
        env.close()
        env = making.construct(factory, size, seed, render_mode)
    if is_vector_env(env):
        return making.open_vector_env(
            env, factory, settings, seed, render_mode if _can_be_drawn(env) else None
        )
    env = factory.wrap(env)
    if isinstance(env, Env):
        return _open_jax_env(env, factory.label, settings, purpose)
    return _open_single_env(env, factory, settings, purpose)


def training_seed(seed: int, step: int) -> int:
    """Returns the seed of a host env's new episodes. It is hashed, or neighbouring seeds would share some."""
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


def _may_read_state(config: Config) -> bool:
    return any(config.for_behavior(name)[1].critic != "own" for name in ("", *config.behaviors))


def _can_be_drawn(env: Any) -> bool:
    return not isinstance(env, Env) and "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())


def _open_jax_env(
    env: Env, label: str, settings: EnvConfig, purpose: ForTraining | ForPlaying
) -> JaxEnv | HostEnv:
    if settings.exclusive:
        raise UsageError(f"env.exclusive is for a Gymnasium env, and {label} is a JAX env.")
    params = resolve_params(env, settings.params)
    if isinstance(purpose, ForPlaying):
        quick_check(env, params)
        return JaxAdapter(JaxEnv.of(env, label, settings, (), purpose.eval_params), purpose.num_envs)
    purpose.kept.value("env-check", lambda: quick_check(env, params))
    return JaxEnv.of(env, label, settings, purpose.config.curriculum, purpose.config.eval.params)


def _open_single_env(
    env: gymnasium.Env, factory: EnvFactory, settings: EnvConfig, purpose: ForTraining | ForPlaying
) -> HostEnv:
    timeout, metrics = settings.timeout_seconds, settings.metrics
    if isinstance(purpose, ForPlaying):
        played: HostEnv
        if purpose.in_worker and not settings.exclusive:
            played = ManyCopies.one_in_a_worker(probe(env, factory, timeout, metrics))
        else:
            limited = with_declared_limit(env)
            played = OneCopy(describe(limited, factory, timeout, metrics), limited, defers_reset=True)
        played.set_lesson(int(bool(purpose.eval_params)))
        return played
    if settings.exclusive:
        return OneCopy(describe(env, factory, timeout, metrics, exclusive=True), env)
    probed = probe(env, factory, timeout, metrics)
    if (settings.num_envs or 0) > MAX_COPIES:
        raise UsageError(
            f"env.num_envs={settings.num_envs:,} is past the limit of {MAX_COPIES:,} for a Gymnasium env. "
            "Lower it: 8 to 64 is usual."
        )
    return ManyCopies(probed, settings.workers, in_python=purpose.source.python_env is not None)


def _make_game(game: SimulatorId, factory: EnvFactory, settings: EnvConfig) -> GameEnv:
    for name in ("wrappers", "max_episode_steps", *(["metrics"] if game.prefix == "unity" else [])):
        if getattr(settings, name):
            raise UsageError(f"env.{name} cannot reach a game, which decides that itself. Leave it out.")
    settings = settings.model_copy(update={"kwargs": variables.expanded(settings.kwargs, "env.kwargs")})
    if game.prefix == "godot":
        from ppo_jax.envs.adapters.godot.env import GodotEnv

        making.refuse_settings_of_episodes(factory, settings)
        return GodotEnv(game.name, factory.label, settings)

    from ppo_jax.envs.adapters.unity.env import UnityEnv

    return UnityEnv(game.name, factory.label, settings, factory.lessons)


def _open_game(game: GameEnv, seed: int, purpose: ForTraining | ForPlaying) -> HostEnv:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(game.close)
        if isinstance(purpose, ForPlaying):
            game.set_lesson(int(bool(purpose.eval_params)))
            _await_behaviors(game, seed, {purpose.behavior} if purpose.behavior else set(), at_least=0)
        else:
            if purpose.launches:
                game.set_lesson(int(bool(purpose.config.curriculum)))
                fault_rate = purpose.config.env.allowed_fault_rate()
                wanted = _named_behaviors(purpose.config) - purpose.behaviors.keys()
                _await_behaviors(game, seed, wanted, FIRST_STEPS, fault_rate)
            game.expect(purpose.behaviors, purpose.group_room)
        on_failure.pop_all()
    return game


def _named_behaviors(config: Config) -> set[str]:
    names = [config.eval.behavior, config.self_play.behavior if config.self_play else None]
    names += [name for side in config.self_play.sides for name in side] if config.self_play else []
    names += [lesson.until.behavior for lesson in config.curriculum if lesson.until]
    return {*config.behaviors, *filter(None, names)}


def _await_behaviors(
    game: GameEnv, seed: int, wanted: Collection[str], at_least: int, fault_rate: float = 0
) -> None:
    """Launches a game, and plays it at random until it has shown some behavior, and all that are wanted.

    Args:
        at_least: The steps to play in any case, to see its behaviors and count its agents.
        fault_rate: The faults to survive meanwhile, since a rare one would come again at every start.
    """
    play = RandomPlay(game, seed)
    if fault_rate:
        game.survive_faults(fault_rate)
    try:
        for step in range(_STEPS_TO_WAIT):
            if game.buffers and step >= at_least and all(name in game.buffers for name in wanted):
                return
            play.step()
    finally:
        game.faults = None
    if not game.buffers:
        raise TrainingError("No agent of the game has asked for a decision. Give each a Decision Requester.")
    absent = min(set(wanted) - game.buffers.keys())
    warn(
        f"{absent} has not appeared in {_STEPS_TO_WAIT:,} exchanges. The game has {', '.join(game.buffers)}."
    )
