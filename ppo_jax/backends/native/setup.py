"""Makes the native backend for a run, once it has been built and has passed its check."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp

from ppo_jax.backends import self_check
from ppo_jax.backends.base import BackendOption, Workload
from ppo_jax.backends.native import build
from ppo_jax.backends.native.backend import NativeBackend
from ppo_jax.backends.native.user_encoder import StandIn
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.policy import Policy
from ppo_jax.utils import cache, devices

TOLERANCE = 0.005  # far above float32 rounding, and far below what a mistake does

# The kernels take any shapes with the same code, so the check has its own. They end in a ragged chunk.
_CHECK_AGENTS, _CHECK_AGENTS_WITH_IMAGES, _CHECK_BLOCK, _CHECK_SEQUENCE = 105, 5, 5, 3

_passed: set[Hashable] = set()  # all that the kernels saw of each check that they have passed in this process


def _unsupported(policy: Policy, workload: Workload, device: Any) -> str | None:
    if device.platform != "cpu":
        return f"they run on a CPU, and the device is {device.device_kind}"
    if policy.config.module is not None:
        return "network.module is set, and they compute the built-in networks only"
    if policy.network.dtype != jnp.float32:
        return f"precision is {jnp.dtype(policy.network.dtype).name}, and they compute in float32"
    return None


def _create(policy: Policy, workload: Workload, device: Any, required: bool) -> NativeBackend:
    checked, options = _checked_policy(policy), devices.quick_compile(0)
    ppo = PPOConfig(
        rollout_steps=2 * checked.sequence_length,
        minibatches=2,
        shuffle_block=_CHECK_BLOCK,
        value_clip=workload.ppo.value_clip,
        optimizer="muon" if workload.with_muon else "adam",
    )
    agents = _CHECK_AGENTS_WITH_IMAGES if policy.featurize.images else _CHECK_AGENTS
    workload = dataclasses.replace(workload, ppo=ppo, num_agents=agents)
    reference = functools.cache(self_check.references(checked, workload, options))
    library = build.load(build.best_instruction_set(), meanwhile=lambda: reference(0))
    backend = NativeBackend(policy, library)
    network = backend.layout.network.tobytes()
    case = library, network, policy.spec.masked, ppo.value_clip is None, ppo.optimizer
    if case not in _passed:
        verdict = cache.Entry("kernel-check", case)  # the library's name holds a hash of its machine code
        if verdict.read() is None:
            self_check.require_answers(
                NativeBackend(checked, library), reference, TOLERANCE, options, with_muon=workload.with_muon
            )
            verdict.write()
        _passed.add(case)
    return backend


def _checked_policy(policy: Policy) -> Policy:
    """Returns the policy with short sequences, and with none of the user's code."""
    assert isinstance(policy.network, ActorCritic)
    config, changes = policy.config, dict[str, Any]()
    if config.memory:
        changes["memory"] = config.memory.model_copy(update={"sequence_length": _CHECK_SEQUENCE})
    if config.encoder:
        changes["encoder"] = f"{StandIn.__module__}:{StandIn.__name__}"
        changes["encoder_kwargs"] = {"width": policy.network.stages.bodies[0].inputs[0].width}
    if not changes:
        return policy
    config = config.model_copy(update=changes)
    return Policy(policy.spec, config, policy.featurize.normalize, frame_stack=policy.frame_stack)


NATIVE = BackendOption("native", "cpu", _unsupported, _create)
