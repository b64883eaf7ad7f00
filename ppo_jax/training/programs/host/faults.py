"""Puts the faults of a host env into an iteration's metrics, over all hosts."""

import numpy as np

from ppo_jax.algo.metrics import FAULT_COUNTS, FAULT_PREFIX
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.base import AllGather


class HostFaults:
    """Has an env survive its faults, up to `max_rate`. The env itself tells the user, and stops the run."""

    def __init__(self, env: HostEnv, max_rate: float, all_gather: AllGather) -> None:
        env.survive_faults(max_rate)
        assert env.faults
        self._count, self._all_gather = env.faults, all_gather
        self._taken, self._has_given_first = 0, False

    def take_metrics(self) -> Arrays:
        """Returns the count since the last call, and once the arrays of the first fault."""
        new, self._taken = self._count.episodes - self._taken, self._count.episodes
        metrics = {FAULT_COUNTS: np.array([[total := sum(self._all_gather(new)), 0]])}
        if total and not self._has_given_first:
            self._has_given_first, first = True, self._count.first
            arrays = next(filter(None, self._all_gather(first.to_arrays() if first else {})))
            metrics |= {FAULT_PREFIX + name: array for name, array in arrays.items()}
        return metrics
