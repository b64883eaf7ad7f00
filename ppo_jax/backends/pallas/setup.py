"""This module makes the fused backend for a run, once it has passed its checks on the device."""

from typing import Any

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import self_check
from ppo_jax.backends.mlp import Unusable, describe
from ppo_jax.backends.pallas import scan_check, timing
from ppo_jax.backends.pallas.eligibility import require_within_limits
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.backends.workload import Workload
from ppo_jax.policy.policy import Policy

TOLERANCE = 0.03  # several times what 16-bit rounding does, and far less than what a mistake does

_AMPERE = 8  # the first compute capability with bfloat16 products


def checked_backend(policy: Policy, job: Workload, device: Any, required: bool) -> Backend:
    """Returns the fused backend, or raises `Unusable`. On a CPU its kernels are interpreted.

    Args:
        required: Whether the user asked for these kernels by name. If not, the streamed form must also be
            faster than XLA on this device, or have been the run's choice before.
    """
    if job.absent_agents:
        raise Unusable("they take no env with several agents")
    if job.vmapped:
        raise Unusable("they take one run at a time")
    interpret = device.platform == "cpu"
    capability = "" if interpret else _capability(device)
    tuning = Tuning.of(require_within_limits(describe(policy)), capability)
    must_beat_xla = tuning.streamed and not required
    if must_beat_xla and jax.process_count() > 1:
        raise Unusable(
            "a network of this size takes them only after a timing, on which several processes could "
            "disagree (kernels=fused takes them untimed)"
        )

    # Pallas is slow to import, so it is imported only once the kernels are to be tried.
    from ppo_jax.backends.pallas import triton
    from ppo_jax.backends.pallas.backend import FusedBackend

    if not (interpret or triton.is_available()):
        raise Unusable(f"jax {jax.__version__} lacks Pallas's Triton back end, which jax 0.11 has")
    backend = FusedBackend(policy, tuning, interpret)
    self_check.require_agreement(backend, job, TOLERANCE)
    scan_check.require_same_scans(backend, job)
    if must_beat_xla and job.previous != backend.name:
        _require_faster_than_xla(backend, job)
    return backend


def _require_faster_than_xla(backend: Backend, job: Workload) -> None:
    fused, xla = timing.iteration_seconds([backend, Backend(backend.policy)], job)
    if not fused < xla:
        raise Unusable(
            f"on this device an iteration's networks took them {1000 * fused:,.2f} ms, and XLA "
            f"{1000 * xla:,.2f} ms (kernels=fused takes them anyway)"
        )


def _capability(device: Any) -> str:
    """Returns a compute capability such as `9.0`, or raises `Unusable` if it is too low."""
    capability = str(getattr(device, "compute_capability", ""))
    major = capability.partition(".")[0]  # on AMD GPUs a name, such as gfx942
    if device.platform != "gpu" or not major.isdigit() or int(major) < _AMPERE:
        raise Unusable(f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}")
    return capability
