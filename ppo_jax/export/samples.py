"""Reads the real observations that a checkpoint keeps. No model holds any of them."""

from collections.abc import Collection

import numpy as np

from ppo_jax.algo import obs_samples
from ppo_jax.run import named_arrays
from ppo_jax.spaces import Arrays

_OBSERVATION = named_arrays.STORED_NAMES[obs_samples.ObsSamples]["observation"]


class Samples:
    """One behavior's `ObsSamples` among a checkpoint's arrays, as `[rows, ...]` without unfilled slots."""

    def __init__(self, arrays: Arrays, behavior: str, iteration: int) -> None:
        self._arrays, self._prefix = arrays, named_arrays.obs_samples_prefix(behavior)
        self._filled = min(max(iteration, 1), obs_samples.SLOTS)  # step 0 is saved with one slot filled

    def model_input(self, name: str) -> np.ndarray:
        fields = {"action_mask": f"{_OBSERVATION}.mask", "memory": "memory"}
        return self._rows(fields.get(name, f"{_OBSERVATION}.obs.{named_arrays.escaped(name)}"))

    def transitions(self, names: Collection[str]) -> tuple[Arrays, Arrays, np.ndarray]:
        """Returns the named observations, those one step later, and whether the two are of one episode."""
        following = {name: self._rows(f"next_obs.{named_arrays.escaped(name)}") for name in names}
        return {name: self.model_input(name) for name in names}, following, self._rows("continued")

    def _rows(self, field: str) -> np.ndarray:
        filled = np.asarray(self._arrays[self._prefix + field])[: self._filled]
        return filled.reshape(-1, *filled.shape[2:])
