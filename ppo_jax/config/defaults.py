"""This module gives the settings that a user left out the defaults that suit the env.

The rule reads the env's spaces and time limit, and never its name. A stored run has a value for every
setting, so none of this applies to it. `bench.defaults` measures the rule, which docs/settings.md states.
"""

from dataclasses import dataclass
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged


@dataclass(frozen=True)
class EnvTraits:
    """EnvTraits are the facts about an env that its defaults depend on.

    Attributes:
        on_host: Whether the envs step in Python, so that a step costs more than learning from it.
        continuous_actions: The size of the largest behavior's action, or 0 if any action is discrete.
        critic_only: The keys of the observation that the env means for the critic.
    """

    on_host: bool
    continuous_actions: int
    max_episode_steps: int | None
    critic_only: tuple[str, ...] = ()


def with_env_defaults(config: Config, env: EnvTraits) -> Config:
    """Returns the config with the env's defaults for the settings that it does not give."""
    defaults: dict[str, Any] = {}
    if env.critic_only and not config.network.shared:
        defaults["network"] = {"critic_only": list(env.critic_only)}
    return Config(**merged(defaults, config.model_dump(exclude_unset=True)))
