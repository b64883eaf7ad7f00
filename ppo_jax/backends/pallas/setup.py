"""Makes the fused backend for a run, once it has passed its checks on the device."""

from typing import Any

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import self_check
from ppo_jax.backends.base import BackendOption, Unusable, Workload
from ppo_jax.backends.pallas import eligibility, scan_check, timing
from ppo_jax.backends.pallas.mlp import describe
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.policy.policy import Policy

TOLERANCE = 0.03  # several times what 16-bit rounding does, and far less than what a mistake does

_AMPERE = 8  # the first compute capability with bfloat16 products


def _unsupported(policy: Policy, workload: Workload, device: Any) -> str | None:
    if workload.vmapped:
        return "they take one run at a time"
    major = _capability(device).partition(".")[0]  # on AMD GPUs a name, such as gfx942
    if device.platform != "cpu" and not (
        device.platform == "gpu" and major.isdigit() and int(major) >= _AMPERE
    ):
        return f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    return eligibility.unsupported(policy)


def _create(policy: Policy, workload: Workload, device: Any, required: bool) -> Backend:
    """Unless `required`, the streamed form must beat XLA on this device, or have been the run's choice."""
    interpret = device.platform == "cpu"
    tuning = Tuning.of(describe(policy), _capability(device))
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
    self_check.require_agreement(backend, workload, TOLERANCE)
    scan_check.require_same_scans(backend, workload)
    if must_beat_xla and workload.previous != backend.name:
        _require_faster_than_xla(backend, workload)
    return backend


def _require_faster_than_xla(backend: Backend, workload: Workload) -> None:
    fused, xla = timing.iteration_seconds([backend, Backend(backend.policy)], workload)
    if not fused < xla:
        raise Unusable(
            f"on this device an iteration's networks took them {1000 * fused:,.2f} ms, and XLA "
            f"{1000 * xla:,.2f} ms (kernels=fused takes them anyway)"
        )


def _capability(device: Any) -> str:
    """Returns a GPU's compute capability, such as `9.0`, and nothing for another device."""
    return str(getattr(device, "compute_capability", ""))


def _warning(device: Any) -> str | None:
    if device.platform == "cpu":
        return "The fused kernels are interpreted on a CPU, which is slow and only for checking them."
    return None


FUSED = BackendOption("fused", "gpu", _unsupported, _create, warning=_warning)
