"""Looks at one copy of a Gymnasium env, with a single reset, to learn its spaces and what it can do."""

from typing import NamedTuple

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs import action_names, episode_rules
from ppo_jax.envs.adapters import pettingzoo
from ppo_jax.envs.adapters.atari_wrappers import RawScore
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host import masks, wrappers
from ppo_jax.envs.host.buffers import BufferLayout
from ppo_jax.envs.host.checks import EnvError, EnvMistake, checked_reset
from ppo_jax.envs.host.guard import Guard
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import MultiAgentSpec, Roster, multi_agent_spec
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import AGENT, BehaviorSpec


class Description(NamedTuple):
    """What all copies of an env have in common.

    Attributes:
        spec: The spaces of one copy. With several agents they are the joint ones of `agent_spec`.
        timeout: The setting `env.timeout_seconds`.
    """

    info: EnvInfo
    spec: BehaviorSpec
    agent_spec: MultiAgentSpec | None
    factory: EnvFactory
    timeout: float | None


def describe(
    env: gymnasium.Env,
    factory: EnvFactory,
    timeout: float | None,
    metrics: Reductions,
    exclusive: bool = False,
) -> Description:
    """Closes and refuses an env that cannot be trained or played in."""
    guard, label = Guard(timeout), factory.label
    try:
        _refuse_unusable(env, label)
        spec = behavior_spec(env, guard)
    except BaseException as error:
        guard.close(env.close)
        if isinstance(error, EnvError):
            kind = EnvMistake if error.broke_api else TrainingError
            raise kind(f"{label} {str(error).rstrip()}") from error.__cause__
        if isinstance(error, UsageError):
            raise EnvMistake(str(error)) from None
        raise
    guard.close()
    agent_spec, dt, limit = multi_agent_spec(env), _dt(env), wrappers.time_limit(env)
    info = EnvInfo(
        label,
        agent_spec or {AGENT: Roster(spec, 1)},
        max_episode_steps=limit,
        declared_limit=episode_rules.declared_limit(env),
        dt=1 / fps if (fps := env.metadata.get("render_fps")) else dt,
        **action_names.labels_of(env)._asdict(),
        metrics=metrics,
        seeds_episodes=True,
        has_several_agents=bool(agent_spec),
        has_absent_agents=bool(agent_spec),
        has_teams=bool(agent_spec),
        has_own_score=RawScore.applies_to(env),
        can_copy=True,
        can_render=env.render_mode == "rgb_array",
        defaults=pettingzoo.defaults(env),
        metadata={
            "env_kwargs": dict(factory.kwargs),
            "env_params": dict(factory.params) or None,
            "env_wrappers": factory.wrapper_names(),
            "env_stack": str(env),
            "dt": dt,
            "max_episode_steps": limit,
            **({"env_batched": True} if exclusive else {}),
        },
        normalizers=wrappers.normalizers_around(env),
        model_wrappers=wrappers.needed_by_the_model(env),
        hiding_the_mask=wrappers.hiding_the_mask(env, spec),
        state_bytes=4 * BufferLayout(spec, 1).size,
    )
    return Description(info, spec, agent_spec, factory, timeout)


def behavior_spec(env: gymnasium.Env, guard: Guard) -> BehaviorSpec:
    """Returns an env's spaces. It resets the env, to see whether there is an action mask."""
    obs, info = guard(lambda: checked_reset(env.reset(seed=0)))
    masked = masks.is_masked(env.action_space, masks.method_of(env) or masks.find(obs, info))
    return BehaviorSpec(env.observation_space, env.action_space, masked)


def _refuse_unusable(env: gymnasium.Env, label: str) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise UsageError(f"{label} has no {name}. Set it in __init__, to one of gymnasium.spaces.")
    try:
        spaces.leaves(env.observation_space, "obs")
    except UsageError as error:
        raise UsageError(
            f"{error} A wrapper in env.wrappers can leave that part out or convert it, as "
            "{gymnasium.wrappers:FilterObservation: {filter_keys: [image]}} keeps only `image`."
        ) from None
    wrappers.refuse_old_interface(env, label)


def _dt(env: gymnasium.Env) -> float | None:
    """Returns the seconds per step, which MuJoCo's envs and Pendulum call `dt`, and CartPole `tau`."""
    names = ("dt", "tau") if type(env.unwrapped).__name__ == "CartPoleEnv" else ("dt",)
    values = [getattr(env.unwrapped, name, None) for name in names]
    return next((float(dt) for dt in values if isinstance(dt, float | np.floating) and 0 < dt < np.inf), None)
