"""An env, built and checked, as the trainer sees it whatever its kind."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.base import Env
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.curriculum import LESSON, CurriculumWrapper
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.source import EnvSource
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.errors import UsageError
from ppo_jax.training.host_world import HostWorld
from ppo_jax.training.programs.base import ProgramSpec, TrainProgram
from ppo_jax.training.programs.jax_env import JaxEnvProgram


class World(Protocol):
    """Attributes are as in `VectorEnv`, and `params` is what the env's functions are given."""

    on_host: bool
    splitter: BehaviorSplitter
    max_episode_steps: int | None
    state_bytes: int
    step_operations: int
    params: Mapping[str, Any]

    def facts(self) -> dict[str, Any]:
        """What a model's metadata says of the env beside its id, as strict JSON."""

    def program(self, setup: ProgramSpec) -> TrainProgram: ...


def open_world(source: EnvSource, config: Config) -> World:
    factory = source.factory(config)
    env = factory.make()
    if isinstance(env, Env):
        return JaxWorld(env, config)
    if config.self_play:
        env.close()
        raise UsageError(
            f"self_play needs a JAX env, and {factory.label} steps on the host. Leave self_play out."
        )
    return HostWorld(factory, env, config.env, in_python=source.python_env is not None)


class JaxWorld:
    on_host = False

    def __init__(self, env: Env, config: Config) -> None:
        self.params: Mapping[str, Any] = resolve_params(env, config.env.params)
        quick_check(env, self.params)
        self.vector = self.fixed = vector = VectorEnv(env, self.params, config.env.max_episode_steps)
        if config.curriculum:
            taught, params = (
                CurriculumWrapper(env, config.curriculum, self.params),
                {**self.params, LESSON: np.int32(0)},
            )
            self.vector = VectorEnv(taught, params, config.env.max_episode_steps)
        self.splitter = vector.splitter
        self.max_episode_steps = vector.max_episode_steps
        self.state_bytes, self.step_operations = vector.state_bytes, vector.step_operations

    def facts(self) -> dict[str, Any]:
        dt = self.fixed.env.dt
        return {
            "env_params": {name: _plain(value) for name, value in self.params.items()},
            "dt": None if dt is None else float(dt),
            "max_episode_steps": None if self.max_episode_steps is None else int(self.max_episode_steps),
        }

    def program(self, setup: ProgramSpec) -> TrainProgram:
        return JaxEnvProgram(setup, self.vector, self.fixed)


def _plain(value: np.ndarray) -> Any:
    """With the fewest digits that give the same float32, and infinity as text."""
    if value.ndim:
        return [_plain(item) for item in value]
    if value.dtype.kind != "f":
        return value.item()
    return float(str(value)) if np.isfinite(value) else str(value)
