"""The `env` section. docs/gymnasium.md explains `wrappers`, `workers` and `timeout_seconds`."""

from typing import Annotated

from pydantic import Field, JsonValue

from ppo_jax.config.fields import Count, Integer, Positive, Section


class EnvConfig(Section):
    id: str | None = None
    num_envs: Count | None = None
    max_episode_steps: Count | None = None
    kwargs: dict[str, JsonValue] = {}
    params: dict[str, JsonValue] = {}
    wrappers: list[JsonValue] = []  # each `pkg.mod:Name` or `{pkg.mod:Name: {argument: value}}`
    workers: Annotated[Integer, Field(ge=0)] | None = None
    timeout_seconds: Positive | None = 120.0
