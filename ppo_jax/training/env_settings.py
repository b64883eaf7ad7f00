"""Fits a run's settings to its env: it gives them their defaults and sizes, and refuses what cannot apply."""

import contextlib
from collections.abc import Iterator, Mapping

import jax
from gymnasium.spaces import Discrete

from ppo_jax.algo.curriculum import Curriculum
from ppo_jax.algo.self_play.sides import checked_sides
from ppo_jax.config.defaults import EnvTraits, with_env_defaults, with_sensor_networks
from ppo_jax.config.resolve import resolve
from ppo_jax.config.schema import Config
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import PREFIX, SUCCESS
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Featurizer
from ppo_jax.run.callbacks import CALLBACK_PREFIX
from ppo_jax.run.changes import with_settings
from ppo_jax.training.learners import columns_per_env, has_group_critic
from ppo_jax.training.mesh import EnvMesh
from ppo_jax.training.rows import scored_behaviors
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import SINGLE_DEVICE


def checked_config(env: EnvInfo, config: Config, device_count: int | None = None) -> Config:
    """Returns the resolved config, after the quick checks of its settings against its env.

    For a game that was not launched, the settings that depend on its agents stay unset.

    Args:
        device_count: The devices that share the run's envs. By default, as for a single run.
    """
    if not env.behaviors:
        return with_settings(
            with_env_defaults(config, _traits(env, config)), {"env": {"num_envs": env.num_envs}}
        )
    device_count = device_count or env_mesh(env, config).collectives.count
    config = resolve_config(env, config, make_policies(env, config), device_count)
    Curriculum.from_config(config, env, SINGLE_DEVICE)
    checked_sides(config, env)
    for name in env.behaviors:
        has_group_critic(env, config, name)
    return config


def env_mesh(env: EnvInfo, config: Config) -> EnvMesh:
    """Returns the devices that share a single run's envs."""
    return EnvMesh.of(config.devices, one_per_process=not env.traceable)


def make_policies(env: EnvInfo, config: Config) -> dict[str, Policy]:
    """Returns each behavior's policy."""
    policies, config = {}, with_env_defaults(config, _traits(env, config))
    for name, spec in env.specs.items():
        dtype = devices.compute_dtype(config)
        with _naming(name, env):
            policies[name] = Policy.of(config, name, spec, dtype)
    return policies


@contextlib.contextmanager
def _naming(behavior: str, env: EnvInfo) -> Iterator[None]:
    """Adds to a refusal of network settings which behavior they do not fit, if there are several."""
    try:
        yield
    except UsageError as error:
        if len(env.behaviors) == 1:
            raise
        raise UsageError(
            f"{error} That is for the behavior {behavior}, whose own settings go under behaviors.{behavior}."
        ) from error.__cause__


def resolve_config(env: EnvInfo, config: Config, policies: Mapping[str, Policy], device_count: int) -> Config:
    """Returns the config with a value for every setting that follows the env or the budget."""
    _refuse_what_cannot_apply(env, config)
    traits = _traits(env, config)
    config = with_env_defaults(config, traits)
    _check_eval_metric(env, config)
    lengths = {name: policy.sequence_length for name, policy in policies.items()}
    return resolve(config, traits, lengths, device_count)


def _traits(env: EnvInfo, config: Config) -> EnvTraits:
    layouts = [ActionLayout(spec.action_space) for spec in env.specs.values()]
    is_continuous = not any(layout.branches for layout in layouts)
    config = with_sensor_networks(config, env.sensor_networks)
    featurizers = []
    for name, spec in env.specs.items():
        with _naming(name, env):
            featurizers.append(
                Featurizer(spec.observation_space, config.for_behavior(name)[0], normalize=True)
            )
    return EnvTraits(
        steps_in_python=not env.traceable,
        continuous_actions=max((layout.size for layout in layouts), default=0) if is_continuous else 0,
        max_episode_steps=env.max_episode_steps,
        has_images=any(x.images for x in featurizers),
        vector_size=max(
            (sum(run.width for runs in x.columns().values() for run in runs) for x in featurizers), default=0
        ),
        is_tabular=all(isinstance(spec.observation_space, Discrete) for spec in env.specs.values()),
        critic_only=env.critic_only,
        settings=env.defaults,
        agents=columns_per_env(env, config),
        players=sum(roster.size for roster in env.behaviors.values() if roster.takes_turns),
        has_groups=any(roster.has_groups for roster in env.behaviors.values()),
        num_envs=env.num_envs,
        can_copy=env.can_copy,
        agents_per_game=env.agents_per_game,
        sensor_networks=env.sensor_networks,
    )


def _refuse_what_cannot_apply(env: EnvInfo, config: Config) -> None:
    if env.num_envs and jax.process_count() > 1:
        raise UsageError(f"{env.label} trains on one host. Start a single process.")
    if env.num_envs and config.env.num_envs not in (None, env.num_envs):
        way_out = "make the env in a function that takes num_envs, with no default"
        raise UsageError(
            f"env.num_envs is {config.env.num_envs:,}, and the env has {env.num_envs:,}. Leave env.num_envs "
            f"out, or {'env.exclusive, which allows no copies' if config.env.exclusive else way_out}."
        )
    if config.eval.params and not env.can_copy:
        raise UsageError(
            "This env is scored by its training episodes, so eval.params cannot apply. Leave it out."
        )


def _check_eval_metric(env: EnvInfo, config: Config) -> None:
    """Raises UsageError if `eval.metric` cannot be a key of the evaluations. Some show only as they run."""
    metric = config.eval.metric
    if metric.startswith(CALLBACK_PREFIX) or (metric.startswith(PREFIX) and not env.traceable):
        return
    behaviors = scored_behaviors(config, env.behaviors)
    if not behaviors or not set(behaviors) <= set(env.behaviors):  # which resolving the config refuses
        return
    names = [name for behavior in behaviors for name in env.traced_metrics[behavior]]
    names += [] if env.traceable else [SUCCESS, *env.metrics]
    keys = ["episode_return", "episode_return_std", "episode_length", *(PREFIX + name for name in names)]
    if metric not in keys:
        raise UsageError(f"eval.metric={metric} is not measured in an evaluation. {suggest(metric, keys)}")
