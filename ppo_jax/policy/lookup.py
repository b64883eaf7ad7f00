"""A first dense layer that looks up a row of weights for each wide discrete input, with no one-hot vector."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.policy.preprocessing import Columns, Features
from ppo_jax.policy.stages import RELU_GAIN, Source

_MAX_ONE_HOT_WIDTH = 2048  # up to here a matrix product is quick, and needs little memory
_MIN_CHOICES = 64  # a one-hot vector of fewer is no wider than the row of weights that it selects


def wide_inputs(inputs: Sequence[Source]) -> list[Columns]:
    """Returns those inputs of a body that are looked up."""
    wide = [x for x in inputs if isinstance(x, Columns) and x.choices >= _MIN_CHOICES]
    return wide if sum(x.width for x in wide) > _MAX_ONE_HOT_WIDTH else []


class LookupDense(nn.Module):
    """Computes what `nn.Dense` does on all the `inputs` side by side, and has the same parameters."""

    width: int
    inputs: Sequence[Source]
    dtype: Any

    @nn.compact
    def __call__(self, others: jax.Array, features: Features) -> jax.Array:
        """`others` are the inputs that are not `wide_inputs`, side by side."""
        shape = sum(x.width for x in self.inputs), self.width
        kernel = self.param("kernel", nn.initializers.orthogonal(RELU_GAIN), shape)
        total = self.param("bias", nn.initializers.zeros, (self.width,))
        wide, other_rows, first = wide_inputs(self.inputs), [], 0
        for stage in self.inputs:
            if isinstance(stage, Columns) and stage in wide:
                choice = stage.values(features)
                is_valid = (choice >= 0) & (choice < stage.choices)  # as one-hot, any other gives zeros
                starts = first + stage.choices * np.arange(stage.size, dtype=np.int32)
                rows = jnp.take(kernel, starts + choice.astype(jnp.int32), 0, mode="clip")
                total = total + jnp.where(is_valid[..., None], rows, 0).sum(1)
            else:
                other_rows.append(kernel[first : first + stage.width])
            first += stage.width
        if other_rows:
            total = total + others.astype(self.dtype) @ jnp.concatenate(other_rows).astype(self.dtype)
        return total.astype(self.dtype)
