"""An exported model in its env."""

import json
import os
from pathlib import Path
from typing import Any

from ppo_jax import spaces
from ppo_jax.config.env import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.vector import Observation, VectorEnv
from ppo_jax.errors import UsageError
from ppo_jax.evaluation import Episodes, Referee
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.run.directory import PathLike, RunDirectory


def env_settings(source: PathLike, policy: OnnxPolicy, env_id: str | None) -> EnvConfig:
    """The env to play in. A bare model's metadata never makes us import code: that takes `env_id`."""
    trained_in = policy.metadata.get("env_id", "")
    if env_id and registry.env_name(env_id) != trained_in:
        return EnvConfig(id=env_id)
    if os.path.isdir(Path(source).expanduser()):
        settings = RunDirectory.open(source).checkpoint(policy.step).config().env
        env_id = env_id or RunDirectory.open(source).config().env.id
        if env_id is None:
            raise UsageError(
                f"{trained_in} was defined in a notebook or a function. Give --env file.py:Name."
            )
        return settings.model_copy(update={"id": env_id})
    if env_id is None and trained_in not in BUILT_IN:
        raise UsageError(
            f"The model was trained in {trained_in!r}. If you trust that code, name it with --env."
        )
    fields = {"kwargs": "env_kwargs", "params": "env_params", "max_episode_steps": "max_episode_steps"}
    stored = {
        name: json.loads(policy.metadata[key]) for name, key in fields.items() if key in policy.metadata
    }
    # Infinity is stored as text, and is always an env's own default.
    params = {name: x for name, x in stored.pop("params", {}).items() if 'inf"' not in json.dumps(x)}
    return EnvConfig(id=env_id or trained_in, params=params, **stored)


def play(policy: OnnxPolicy, settings: EnvConfig, episodes: int, seed: int, sample: bool) -> Episodes:
    env = registry.make_env(settings)
    params = resolve_params(env, settings.params)
    quick_check(env, params)
    for name, own, other in (
        ("obs", policy.observation_space, env.observation_space),
        ("action", policy.action_space, env.action_space),
    ):
        if _layout(own, name) != _layout(other, name):
            raise UsageError(f"The model's {name} space is {own}, and the env's is {other}. Check --env.")

    def act(behavior: str, seen: Observation) -> dict[str, Any]:
        action = policy(spaces.unflatten(env.observation_space, seen.obs, "obs"), seen.mask, sample)
        return spaces.flatten(env.action_space, action, "action")

    policy.reset()
    referee = Referee(VectorEnv(env, params, settings.max_episode_steps), episodes, seed)
    return referee.play_on_host(act, params)[spaces.AGENT]


def _layout(space: Any, name: str) -> Any:
    """What must agree for a model to run; bounds need not."""
    return {path: leaf.shape for path, leaf in spaces.leaves(space, name).items()}, spaces.branches(space)
