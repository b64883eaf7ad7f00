"""This module turns the `kernels` setting into a backend."""

from collections.abc import Mapping
from typing import Any

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.backends.mlp import NotAnMlp, Unusable, describe
from ppo_jax.backends.native import setup as native
from ppo_jax.backends.pallas import setup as pallas
from ppo_jax.backends.workload import Workload
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy

_MAKERS = {"native": native.checked_backend, "fused": pallas.checked_backend}
_AUTO = {"cpu": "native", "gpu": "fused"}  # by platform
_AS_BEFORE = (
    "Training with XLA, as at the run's last checkpoint, so it continues exactly. To switch, add kernels={}."
)
_INTERPRETED = "The fused kernels are interpreted on a CPU, which is slow and only for checking them."


def select_backend(policy: Policy, setting: str, job: Workload) -> tuple[Backend, str | None]:
    """Returns the backend for a behavior, and a sentence for the user if there is anything to say."""
    device = _device()
    name = _AUTO.get(device.platform, "xla") if setting == "auto" else setting
    if name == "xla":
        return Backend(policy), None
    try:
        if setting == "auto" and job.previous == "xla":
            describe(policy)
            return Backend(policy), _AS_BEFORE.format(name)
        backend = _MAKERS[name](policy, job, device, required=setting == name)
    except Unusable as reason:
        if setting == name:
            raise UsageError(
                f"kernels={name}, but the {name} kernels cannot be used: {reason}. Use kernels=auto or xla."
            ) from reason
        if name == "native" and isinstance(reason, NotAnMlp):
            return Backend(policy), None  # the network is the user's choice, and there is nothing to mend
        return Backend(policy), f"Training with XLA, not the {name} kernels: {reason}."
    return backend, _INTERPRETED if (name, device.platform) == ("fused", "cpu") else None


def previous_choice(record: Mapping[str, Any], behavior: str) -> str | None:
    """Returns the backend that `kernels: auto` took for a checkpoint, if it did so on this platform."""
    if record["settings"]["kernels"] != "auto" or record["platform"] != _device().platform:
        return None
    if "backends" in record:
        return record["backends"].get(behavior)
    return None if "+" in record["kernels"] else record["kernels"]  # older records name them all together


def _device() -> Any:
    return jax.local_devices()[0]
