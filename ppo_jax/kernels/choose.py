"""The `kernels` setting. Pallas is imported only once the kernels are to be tried."""

from typing import Any

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.config.schema import PPOConfig
from ppo_jax.errors import UsageError
from ppo_jax.kernels.eligibility import Unusable, describe
from ppo_jax.kernels.tuning import Tuning
from ppo_jax.policy.policy import Policy

_AMPERE = 8  # the first compute capability with bfloat16 products
_INTERPRETED = "The fused kernels are interpreted on a CPU, which is slow and only for checking them."


def choose_backend(
    policy: Policy, setting: str, ppo: PPOConfig, num_agents: int, obstacle: str | None = None
) -> tuple[Backend, str | None]:
    """The backend for a behavior, and a sentence for the user if there is anything to say.

    Args:
        setting: `auto`, `fused` or `xla`.
        ppo: Resolved.
        num_agents: The behavior's agents in all envs of one device.
        obstacle: A clause, if something beside the policy rules the kernels out.
    """
    if setting == "xla":
        return Backend(policy), None
    device = _device()
    if setting == "auto" and device.platform != "gpu":
        return Backend(policy), None
    try:
        if obstacle:
            raise Unusable(obstacle)
        backend = _fused(policy, ppo, num_agents, device)
    except Unusable as reason:
        if setting == "fused":
            raise UsageError(
                f"kernels=fused, but the fused kernels cannot be used: {reason}. Use kernels=auto or xla."
            ) from reason
        return Backend(policy), f"Training with XLA, not the fused kernels: {reason}."
    return backend, _INTERPRETED if device.platform == "cpu" else None


def _device() -> Any:
    return jax.local_devices()[0]


def _fused(policy: Policy, ppo: PPOConfig, num_agents: int, device: Any) -> Backend:
    interpret = device.platform == "cpu"
    capability = "" if interpret else _capability(device)
    tuning = Tuning.of(describe(policy), capability)

    from ppo_jax.kernels import startup_check, triton
    from ppo_jax.kernels.backend import FusedBackend

    if not (interpret or triton.is_available()):
        raise Unusable(f"jax {jax.__version__} lacks Pallas's Triton back end, which jax 0.11 has")
    backend = FusedBackend(policy, tuning, interpret)
    startup_check.require_agreement(backend, ppo, num_agents)
    return backend


def _capability(device: Any) -> str:
    """Such as `9.0`. Raises `Unusable` for a device that cannot run the kernels."""
    capability = str(getattr(device, "compute_capability", ""))
    major = capability.partition(".")[0]  # on AMD GPUs a name, such as gfx942
    if device.platform != "gpu" or not major.isdigit() or int(major) < _AMPERE:
        raise Unusable(f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}")
    return capability
