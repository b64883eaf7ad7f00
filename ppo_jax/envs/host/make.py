"""One env behind Gymnasium's interface, whatever kind its id names."""

import gymnasium

from ppo_jax.config.env import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.as_gymnasium import as_gymnasium
from ppo_jax.envs.host.masks import action_mask
from ppo_jax.envs.protocol import Env

__all__ = ["action_mask", "is_host", "make_gymnasium"]


def is_host(config: EnvConfig) -> bool:
    """Whether the id names a Gymnasium env. To tell for a user's function, it calls that once."""
    recipe = registry.recipe(config)
    if (known := registry.makes_host_env(recipe.maker)) is not None:
        return known
    env = registry.build(recipe)
    if isinstance(env, gymnasium.Env):
        env.close()
    return not isinstance(env, Env)


def make_gymnasium(config: EnvConfig, render_mode: str | None = None) -> gymnasium.Env:
    """The env as training sees it: with its wrappers, its params and its time limit."""
    env = registry.build(registry.recipe(config), render_mode)
    if isinstance(env, gymnasium.Env):
        return env
    if config.max_episode_steps:
        object.__setattr__(env, "max_episode_steps", config.max_episode_steps)  # it may be a frozen dataclass
    return as_gymnasium(env, render_mode, config.params)
