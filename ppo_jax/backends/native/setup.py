"""This module makes the native backend for a run, once it has been built and has passed its check."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import self_check
from ppo_jax.backends.mlp import Unusable, describe
from ppo_jax.backends.native import build
from ppo_jax.backends.native.backend import NativeBackend
from ppo_jax.backends.workload import Workload
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.utils import devices

TOLERANCE = 0.005  # far above float32 rounding, and far below what a mistake does

# The kernels take any shapes with the same code, so the check has its own: a full chunk, and a ragged one.
_CHECK_PPO, _CHECK_AGENTS = PPOConfig(rollout_steps=2, minibatches=2, shuffle_block=5), 75

_passed: set[Hashable] = set()  # all that the kernels saw of each check that they have passed in this process


def checked_backend(policy: Policy, job: Workload, device: Any, required: bool) -> Backend:
    """Returns the native backend, or raises `Unusable`."""
    if device.platform != "cpu":
        raise Unusable(f"they run on a CPU, and the device is {device.device_kind}")
    mlp = describe(policy)
    if policy.network.dtype != jnp.float32:
        raise Unusable(f"precision is {jnp.dtype(policy.network.dtype).name}, and they compute in float32")
    job, options = (
        dataclasses.replace(job, ppo=_CHECK_PPO, num_agents=_CHECK_AGENTS),
        devices.quick_compile(0),
    )
    reference = functools.cache(lambda: self_check.reference(policy, job, options))
    backend = NativeBackend(policy, build.load(build.best_instruction_set(), meanwhile=reference))
    if (case := (backend.library, mlp, policy.spec.masked, job.absent_agents)) not in _passed:
        self_check.require_answers(backend, *reference(), TOLERANCE, options)
        _passed.add(case)
    return backend
