"""The limits within which the fused kernels compute an MLP."""

import itertools

from ppo_jax.backends.pallas.mlp import Mlp

MAX_LAYERS = 3
MAX_WIDTH = 256
MAX_FEATURES = 256
MAX_OUTPUTS = 64
MAX_BRANCHES = 16
MAX_WEIGHTS = 100_000  # products are unrolled, and past this they take minutes to compile

_ACTIVATIONS = ("tanh", "relu", "elu", "swish")


def exceeded_limit(mlp: Mlp) -> str | None:
    """Returns the first limit that an MLP exceeds, as a clause for `Unusable`, if there is one."""
    if mlp.layer_norm:
        return "network.layer_norm is set, and they compute plain MLPs only"
    if mlp.activation not in _ACTIVATIONS:
        return f"network.activation is {mlp.activation}, and they have only {', '.join(_ACTIVATIONS)}"
    if not 1 <= len(mlp.hidden) <= MAX_LAYERS:
        return f"network.hidden has {len(mlp.hidden)} layers, and they take 1 to {MAX_LAYERS}"
    if len(mlp.critic_hidden) != len(mlp.hidden):
        return (
            f"network.critic_hidden has {len(mlp.critic_hidden)} layers and network.hidden has "
            f"{len(mlp.hidden)}, and they take an actor and a critic of equal depth"
        )
    weights = sum(a * b for a, b in itertools.pairwise(mlp.widest(mlp.bodies)))
    for what, count, limit in (
        ("units in a layer of network.hidden", max(mlp.hidden), MAX_WIDTH),
        ("units in a layer of network.critic_hidden", max(mlp.critic_hidden), MAX_WIDTH),
        ("observation features", mlp.critic_features, MAX_FEATURES),
        ("outputs of the network", mlp.outputs, MAX_OUTPUTS),
        ("discrete action branches", len(mlp.branches), MAX_BRANCHES),
        ("weights in the hidden layers of one network", weights, MAX_WEIGHTS),
    ):
        if count > limit:
            return f"there are {count:,} {what}, and they take at most {limit:,}"
    return None
