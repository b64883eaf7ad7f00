"""A Gymnasium env as a `World`."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.pool import WorkerConfig
from ppo_jax.envs.host.probe import probe
from ppo_jax.errors import UsageError
from ppo_jax.training.programs.base import ProgramSpec, TrainProgram
from ppo_jax.training.programs.host_env import HostEnvProgram

MAX_ENVS = 4096  # each is a Python object that steps by itself


class HostWorld:
    """
    Args:
        env: One copy, to look at and close.
        in_python: See `WorkerConfig`.
    """

    on_host = True
    step_operations = 0

    def __init__(self, factory: EnvFactory, env: gymnasium.Env, settings: EnvConfig, in_python: bool) -> None:
        found = probe(env, factory.label, settings.timeout_seconds)
        if (settings.num_envs or 0) > MAX_ENVS:
            raise UsageError(
                f"env.num_envs={settings.num_envs:,} is past the limit of {MAX_ENVS:,} for a Gymnasium env. "
                "Lower it: 8 to 64 is usual."
            )
        self._worker_config = WorkerConfig(
            factory, found, settings.workers, settings.timeout_seconds, in_python
        )
        self.splitter = BehaviorSplitter(found.spec, (), found.agent_spec)
        self.params: Mapping[str, Any] = {}
        self.max_episode_steps = found.max_episode_steps
        self.state_bytes = 4 * StepLayouts(found.spec, 1).size

    def facts(self) -> dict[str, Any]:
        factory, found = self._worker_config.factory, self._worker_config.probe
        return {
            "env_kwargs": dict(factory.kwargs),
            "env_params": dict(factory.params) or None,
            "env_wrappers": list(factory.wrappers),
            "env_stack": found.stack,
            "dt": found.dt,
            "max_episode_steps": found.max_episode_steps,
        }

    def program(self, setup: ProgramSpec) -> TrainProgram:
        return HostEnvProgram(setup, self._worker_config, self.splitter)
