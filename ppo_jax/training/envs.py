"""This module builds and checks the env of a run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.schema import Config
from ppo_jax.envs.base import Env
from ppo_jax.envs.batched.base import BatchedEnv
from ppo_jax.envs.batched.factory import make_any
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.curriculum import LESSON, CurriculumWrapper, with_eval_params
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host.base import HostVectorEnv
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.pool import EnvPool, WorkerConfig
from ppo_jax.envs.host.probe import Probe, probe
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.source import EnvSource
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.errors import UsageError
from ppo_jax.run.index import Checkpoint
from ppo_jax.training.batched import open_batched_env
from ppo_jax.training.env_base import TrainingEnv, check_eval_metric
from ppo_jax.training.program_key import kept_for
from ppo_jax.utils.json import array_to_json

MAX_HOST_ENVS = 4096  # each is a Python object that steps by itself


@dataclass(frozen=True)
class JaxTrainingEnv(TrainingEnv):
    """A JaxTrainingEnv steps inside the compiled program.

    Attributes:
        plain: The env with `env.params` alone.
        vector, eval_vector: The env with the curriculum, and with `eval.params`.
    """

    plain: VectorEnv
    vector: VectorEnv
    eval_vector: VectorEnv

    def for_run(self, config: Config) -> "JaxTrainingEnv":
        check_eval_metric(config, self.splitter)
        params = resolve_params(self.plain.env, config.env.params)
        return dataclasses.replace(self, params=params, metadata=_jax_metadata(self.plain, params))

    def traits(self, config: Config) -> EnvTraits:
        return dataclasses.replace(super().traits(config), critic_only=self.plain.env._critic_only)


@dataclass(frozen=True)
class HostTrainingEnv(TrainingEnv):
    """A HostTrainingEnv steps in Python, between calls of the compiled policy.

    Attributes:
        make_vector_env: Returns this host's batch, given its size, the host's index and the number of hosts.
    """

    make_vector_env: Callable[[int, int, int], HostVectorEnv]
    probe: Probe


def open_env(source: EnvSource, config: Config, start: Checkpoint | None = None) -> TrainingEnv:
    """Builds one copy of the env and checks it. The caller closes what this returns.

    Args:
        start: The checkpoint that the run continues from.
    """
    factory = source.factory(config)
    seed = np.random.SeedSequence([config.seed, start.step if start else 0]).generate_state(1)[0]
    env = make_any(factory, config.env, int(seed))
    if isinstance(env, Env):
        return _open_jax_env(env, config)
    if isinstance(env, BatchedEnv):
        return open_batched_env(env, config, start.specs() if start else {})
    return _open_host_env(env, factory, config, in_python=source.python_env is not None)


def _open_jax_env(env: Env, config: Config) -> JaxTrainingEnv:
    params, limit = resolve_params(env, config.env.params), config.env.max_episode_steps
    kept_for(config).value("env-check", lambda: quick_check(env, params))
    vector = eval_vector = plain = VectorEnv(env, params, limit, metrics=config.env.metrics)
    check_eval_metric(config, plain.splitter)
    if config.curriculum:
        vector = VectorEnv(
            CurriculumWrapper(env, config.curriculum, params),
            {**params, LESSON: np.int32(0)},
            limit,
            metrics=config.env.metrics,
        )
    if config.eval.params:
        sampling = with_eval_params(env, config.eval.params, params)
        eval_vector = VectorEnv(sampling, params, limit, metrics=config.env.metrics)
    return JaxTrainingEnv(
        splitter=plain.splitter,
        max_episode_steps=plain.max_episode_steps,
        state_bytes=plain.state_bytes,
        step_operations=plain.step_operations,
        params=params,
        metadata=_jax_metadata(plain, params),
        vector=vector,
        plain=plain,
        eval_vector=eval_vector,
    )


def _jax_metadata(vector: VectorEnv, params: Mapping[str, np.ndarray]) -> dict[str, Any]:
    dt, limit = vector.env.dt, vector.max_episode_steps
    return {
        "env_params": {name: array_to_json(value) for name, value in params.items()},
        **({"env_randomize": True} if vector.env._is_randomized else {}),
        "dt": None if dt is None else float(dt),
        "max_episode_steps": None if limit is None else int(limit),
    }


def _open_host_env(
    env: gymnasium.Env, factory: EnvFactory, config: Config, in_python: bool
) -> HostTrainingEnv:
    settings = config.env
    probed = probe(env, factory.label, settings.timeout_seconds, metrics=settings.metrics)
    if (settings.num_envs or 0) > MAX_HOST_ENVS:
        raise UsageError(
            f"env.num_envs={settings.num_envs:,} is past the limit of {MAX_HOST_ENVS:,} for a Gymnasium env. "
            "Lower it: 8 to 64 is usual."
        )
    worker_config = WorkerConfig(
        factory, probed, settings.workers, settings.timeout_seconds, in_python, settings.metrics
    )
    splitter = BehaviorSplitter(probed.spec, (), probed.agent_spec, on_host=True)
    check_eval_metric(config, splitter)
    return HostTrainingEnv(
        splitter=splitter,
        max_episode_steps=probed.max_episode_steps,
        state_bytes=4 * StepLayouts(probed.spec, 1).size,
        step_operations=0,
        params={},
        metadata={
            "env_kwargs": dict(factory.kwargs),
            "env_params": dict(factory.params) or None,
            "env_wrappers": list(factory.wrappers),
            "env_stack": probed.stack,
            "dt": probed.dt,
            "max_episode_steps": probed.max_episode_steps,
        },
        make_vector_env=functools.partial(EnvPool, worker_config),
        probe=probed,
    )
