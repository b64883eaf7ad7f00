"""Lays the parameters out as the kernels read them: one zero-padded float32 vector for each body.

A vector holds room for the loss's statistics, `log_std`, each layer's bias, and then each layer's weights,
row by row. Gradients and Adam's moments have the same layout, so an update converts nothing between steps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.backends.pallas.mlp import Mlp, widest
from ppo_jax.backends.pallas.tuning import MIN_SIDE, side, slices
from ppo_jax.policy.stages import Body

STATS = MIN_SIDE  # the places at the start of a gradient that hold the loss's statistics
ALIGNMENT = MIN_SIDE**2  # divides the size of a vector, and the offset of each layer's weights

_HEADS = {"actor": ["actor_head"], "critic": ["critic_head"], "shared": ["actor_head", "critic_head"]}
_PADDING = -1


class Layout:
    """Says where each parameter of some bodies, and of their heads, lies in `[bodies, size]`.

    Layer `i` maps `widths[i]` to `widths[i + 1]`, and the last layer is the head. All bodies are padded to
    the same widths, so that one kernel serves them: the weights of the features and units that a body lacks
    are zeros, and get no gradient.

    Attributes:
        slices: For the input and each layer's output, the start and size of its chunks.
        widths: Their padded widths.
        log_std_at, bias_at, weights_at: Offsets in a vector. `log_std` lines up with the head's columns.
        is_param: bool `[bodies, size]`, False for padding.
    """

    def __init__(self, mlp: Mlp, bodies: Sequence[Body], chunk: int) -> None:
        self.mlp, self.bodies = mlp, len(bodies)
        self.last_body = bodies[-1]  # whose input holds that of any other
        self.slices = [slices(width, chunk) for width in widest(bodies)]
        self.slices.append([(0, side(mlp.outputs))])  # in one piece, since the loss reduces across it
        self.widths = [sum(size for _, size in chunks) for chunks in self.slices]
        self.shapes = list(itertools.pairwise(self.widths))
        self.layers = len(self.shapes)
        self.log_std_at, *self.bias_at, end = itertools.accumulate([STATS, self.widths[-1], *self.widths[1:]])
        *self.weights_at, self.size = itertools.accumulate(
            (rows * columns for rows, columns in self.shapes), initial=-(-end // ALIGNMENT) * ALIGNMENT
        )
        numbered = _numbered_params(mlp)
        self._flat_index = np.stack([self._arrange(numbered, body) for body in bodies])
        self.is_param = self._flat_index != _PADDING

    def pack(self, flat: jax.Array) -> jax.Array:
        """Returns `[bodies, size]` from a vector in the order of `ravel_pytree(params)`."""
        return jnp.where(self.is_param, _take(flat, np.maximum(self._flat_index, 0)), 0.0)

    def unpack(self, packed: jax.Array) -> jax.Array:
        """Undoes `pack`, for a layout of all the policy's bodies."""
        places = np.flatnonzero(self.is_param)
        return _take(packed.ravel(), places[np.argsort(self._flat_index.ravel()[places])])

    def _arrange(self, numbered: Any, body: Body) -> np.ndarray:
        """Returns the flat index of the parameter at each place of one body's vector."""
        heads = [numbered[name] for name in _HEADS[body.name]]
        head = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *heads)
        layers = [*(numbered[body.name][f"dense_{i}"] for i in range(len(body.hidden))), head]
        vector = np.full(self.size, _PADDING, np.int32)
        if body.name != "critic":
            vector[self.log_std_at + self.mlp.logits :][: self.mlp.continuous] = numbered["log_std"]
        for i, layer in enumerate(layers):
            inputs, outputs = layer["kernel"].shape
            vector[self.bias_at[i] :][:outputs] = layer["bias"]
            padded = vector[self.weights_at[i] :][: math.prod(self.shapes[i])].reshape(self.shapes[i])
            padded[:inputs, :outputs] = layer["kernel"]
        return vector


def _numbered_params(mlp: Mlp) -> Any:
    """Returns the parameter tree with each parameter's index in `ravel_pytree(params)` as its value."""
    shapes, tree = jax.tree.flatten(mlp.param_shapes(), is_leaf=lambda x: isinstance(x, tuple))
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return jax.tree.unflatten(
        tree, [np.arange(*ends).reshape(shape) for ends, shape in zip(bounds, shapes, strict=True)]
    )


def _take(vector: jax.Array, index: np.ndarray) -> jax.Array:
    return jnp.asarray(vector).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
