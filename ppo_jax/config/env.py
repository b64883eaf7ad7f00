"""The `env` section."""

from pydantic import JsonValue

from ppo_jax.config.fields import Count, Section


class EnvConfig(Section):
    id: str | None = None
    num_envs: Count | None = None
    max_episode_steps: Count | None = None
    kwargs: dict[str, JsonValue] = {}
    params: dict[str, JsonValue] = {}
