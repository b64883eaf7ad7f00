"""Gives the settings that a user left out the defaults that suit the env.

The rule reads the env's spaces, its time limit and the budget, and never its name. A stored run has a value
for every setting, so none of this applies to it. `bench.defaults` measures the rule, which docs/settings.md
states.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged

_ENTROPY_COEF = Config().ppo.entropy_coef
_LONG_HORIZON = {"gamma": 0.999, "gae_lambda": 0.995}  # they go together: giving one leaves both alone


@dataclass(frozen=True)
class EnvTraits:
    """The facts about an env that the defaults and the sizes of a run depend on.

    Attributes:
        steps_in_python: If so, a step costs more than learning from it.
        continuous_actions: The size of the largest behavior's action, or 0 if any action is discrete.
        critic_only: The keys of the observation that the env means for the critic.
        settings: Those that the kind of env asks for, such as its model's profile.
        agents, num_envs, can_copy, agents_per_game: As in `EnvInfo`.
    """

    steps_in_python: bool
    continuous_actions: int
    max_episode_steps: int | None
    critic_only: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    agents: Mapping[str, int] = field(default_factory=dict)
    can_copy: bool = True
    num_envs: int | None = None
    agents_per_game: int | None = None


def with_env_defaults(config: Config, env: EnvTraits) -> Config:
    """Returns the config with the env's defaults for the settings that it does not give."""
    settings = config.model_dump(exclude_unset=True)
    network: dict[str, Any] = {}
    ppo: dict[str, Any] = {}
    if env.critic_only and not config.network.shared:
        network["critic_only"] = list(env.critic_only)
    if env.steps_in_python and env.continuous_actions > 1:
        # The noise's variance and its entropy are sums over the actions. These keep both sums as for one.
        network["log_std_init"] = round(-math.log(env.continuous_actions) / 2, 3)
        ppo["entropy_coef"] = _ENTROPY_COEF / env.continuous_actions
    if _affords_long_horizon(config, env) and not _LONG_HORIZON.keys() & settings.get("ppo", {}).keys():
        ppo |= _LONG_HORIZON
    defaults = merged({"network": network, "ppo": ppo}, env.settings)
    has_memory = config.env.frame_stack > 1 or any(config.for_behavior(name)[0].memory for name in env.agents)
    if has_memory and defaults.get("export") == {"profile": "godot"}:  # whose plugin feeds no memory back
        del defaults["export"]
    return Config(**merged(defaults, settings))


def _affords_long_horizon(config: Config, env: EnvTraits) -> bool:
    """Returns whether episodes are long, and few actions and many steps offset a long horizon's variance."""
    has_few_actions = 1 <= env.continuous_actions <= 2
    has_long_episodes = (env.max_episode_steps or 0) >= 1000
    return env.steps_in_python and has_few_actions and has_long_episodes and config.total_steps >= 1_000_000
