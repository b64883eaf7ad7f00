"""Turns the `kernels` setting into a backend."""

from typing import Any

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.backends.base import Unusable, Workload
from ppo_jax.backends.native.setup import NATIVE
from ppo_jax.backends.pallas.setup import FUSED
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy

KERNELS = (FUSED, NATIVE)  # `auto` takes the first that can serve the run, and XLA if none can


def select_backend(policy: Policy, setting: str, workload: Workload) -> tuple[Backend, str | None]:
    """Returns the backend for a behavior, and a sentence for the user if there is anything to say."""
    device, remark = _device(), None
    for option in KERNELS:
        name, required = option.name, setting == option.name
        if not (required or (setting == "auto" and option.platform == device.platform)):
            continue
        try:
            if reason := option.unsupported(policy, workload, device):
                raise Unusable(reason)
            if not required and workload.previous == Backend.name:
                return Backend(policy), (
                    "Training with XLA, as at the run's last checkpoint, so it continues exactly. "
                    f"To switch, add kernels={name}."
                )
            return option.create(policy, workload, device, required), option.warning(device)
        except Unusable as error:
            if required:
                raise UsageError(
                    f"kernels={name}, but the {name} kernels cannot be used: {error}. "
                    "Use kernels=auto or xla."
                ) from error
            remark = f"Training with XLA, not the {name} kernels: {error}."
    return Backend(policy), remark


def _device() -> Any:
    return jax.local_devices()[0]
