"""This module describes an MLP to the native kernels, as the `Network` of src/network.h."""

import itertools
import math

import jax
import numpy as np

from ppo_jax.backends.mlp import Mlp

_ACTIVATIONS = ("tanh", "relu", "elu", "swish")


def network_array(mlp: Mlp) -> np.ndarray:
    """Returns the sizes of the layers, and where each starts among the flat parameters.

    Flattening sorts by name, so a layer's bias comes straight before its kernel, or before its scale.
    """
    starts, size = {}, 0
    for path, shape in jax.tree.leaves_with_path(mlp.param_shapes(), lambda x: isinstance(x, tuple)):
        starts[jax.tree_util.keystr(path, simple=True, separator=".")] = size
        size += math.prod(shape)

    def hidden_layers(body: str) -> list[int]:
        fields = []
        for i, (inputs, outputs) in enumerate(itertools.pairwise(mlp.widths(body))):
            norm_at = starts.get(f"{body}.norm_{i}.bias", -1)
            fields += [inputs, outputs, starts[f"{body}.dense_{i}.bias"], norm_at]
        return fields

    actor, critic = mlp.bodies[0], mlp.bodies[-1]
    return np.array(
        [
            *(size, len(mlp.hidden), len(mlp.critic_hidden)),
            *(max((mlp.head, *mlp.hidden, *mlp.critic_hidden)), _ACTIVATIONS.index(mlp.activation)),
            *(mlp.shared, len(mlp.branches), mlp.continuous, starts["log_std"]),
            *(mlp.widths(actor)[-1], mlp.head, starts["actor_head.bias"], -1),
            *(mlp.widths(critic)[-1], 1, starts["critic_head.bias"], -1),
            *hidden_layers(actor),
            *hidden_layers(critic),
            *mlp.branches,
        ],
        np.int64,
    )
