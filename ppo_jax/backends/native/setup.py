"""This module makes the native backend for a run, once it has been built and has passed its check."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp

from ppo_jax.backends import self_check
from ppo_jax.backends.base import BackendOption, Workload
from ppo_jax.backends.mlp import describe, why_not_an_mlp
from ppo_jax.backends.native import build
from ppo_jax.backends.native.backend import NativeBackend
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.utils import cache, devices

TOLERANCE = 0.005  # far above float32 rounding, and far below what a mistake does

# The kernels take any shapes with the same code, so the check has its own: a full chunk, and a ragged one.
_CHECK_PPO, _CHECK_AGENTS = PPOConfig(rollout_steps=2, minibatches=2, shuffle_block=5), 75

_passed: set[Hashable] = set()  # all that the kernels saw of each check that they have passed in this process


def _unsupported(policy: Policy, workload: Workload, device: Any) -> str | None:
    if device.platform != "cpu":
        return f"they run on a CPU, and the device is {device.device_kind}"
    if reason := why_not_an_mlp(policy):
        return reason
    if policy.network.dtype != jnp.float32:
        return f"precision is {jnp.dtype(policy.network.dtype).name}, and they compute in float32"
    return None


def _create(policy: Policy, workload: Workload, device: Any, required: bool) -> NativeBackend:
    mlp = describe(policy)
    ppo = _CHECK_PPO.model_copy(update={"value_clip": workload.ppo.value_clip})
    workload = dataclasses.replace(workload, ppo=ppo, num_agents=_CHECK_AGENTS)
    options = devices.quick_compile(0)
    reference = functools.cache(lambda: self_check.reference(policy, workload, options))
    backend = NativeBackend(policy, build.load(build.best_instruction_set(), meanwhile=reference))
    case = backend.library, mlp, policy.spec.masked, workload.absent_agents, ppo.value_clip is None
    if case not in _passed:
        verdict = cache.Entry("kernel-check", case)  # the library's name holds a hash of its machine code
        if verdict.read() is None:
            self_check.require_answers(backend, *reference(), TOLERANCE, options)
            verdict.write()
        _passed.add(case)
    return backend


def _is_expected(policy: Policy) -> bool:
    """Returns False for images, memory and encoders, which a task needs, so that nothing is left to fix."""
    return not (policy.featurize.images or policy.config.memory or policy.config.encoder)


NATIVE = BackendOption("native", "cpu", _unsupported, _create, is_expected=_is_expected)
