"""The start-up check of the scan kernel. `backends.self_check` covers the other kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.backend import Backend
from ppo_jax.backends.base import Unusable, Workload

_SUMS = 3  # not a power of two, so that the kernel has to pad them


def require_same_scans(backend: Backend, workload: Workload) -> None:
    """Raises `Unusable` unless `backend.scan_steps` agrees with `jax.lax.scan`, in both directions."""
    assert workload.ppo.rollout_steps
    rng, steps, agents = np.random.default_rng(0), workload.ppo.rollout_steps, workload.num_agents
    added, ended = rng.random((steps, _SUMS, agents), np.float32), rng.random((steps, agents)) < 0.2
    expected = jax.jit(functools.partial(_episode_sums, jax.lax.scan))(added, ended, 0.9)
    try:
        actual = jax.device_get(
            jax.jit(functools.partial(_episode_sums, backend.scan_steps))(added, ended, 0.9)
        )
    except Exception as error:  # Pallas, Triton and the driver each raise their own kinds
        summary = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise Unusable(f"their scan failed to compile or run ({type(error).__name__}: {summary})") from error
    if not jax.tree.all(jax.tree.map(functools.partial(np.allclose, rtol=1e-4), actual, expected)):
        raise Unusable("at start-up their sums over a rollout's steps differed from XLA's")


def _episode_sums(scan: Callable[..., Any], added: jax.Array, ended: jax.Array, gamma: jax.Array) -> Any:
    def step(sums: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums = gamma * sums + inputs[0]
        return jnp.where(inputs[1], 0.0, sums), sums

    return [scan(step, added[0], (added, ended), reverse=reverse) for reverse in (False, True)]
