"""The limits within which the fused kernels compute a policy."""

import itertools

from ppo_jax.backends.pallas.mlp import Mlp, describe, widest, widths
from ppo_jax.policy.policy import Policy

MAX_LAYERS = 3
MAX_WIDTH = 256
MAX_FEATURES = 256
MAX_OUTPUTS = 64
MAX_BRANCHES = 16
MAX_WEIGHTS = 100_000  # products are unrolled, and past this they take minutes to compile

_ACTIVATIONS = ("tanh", "relu", "elu", "swish")
# Any other network setting must be at its default, so one that is added later means XLA until it is listed.
_UNDERSTOOD = (
    *("hidden", "activation", "shared", "critic_only", "log_std_init"),
    *("critic_hidden", "critic_head_gain", "obs_normalization", "obs_clip"),
    *("cnn", "cnn_width", "channels"),  # these do nothing where no observation is an image
    "keep_symmetry",  # nor this without an encoder or a module
    *("entities", "goal"),  # where they name no leaf
)


def unsupported(policy: Policy) -> str | None:
    """Returns why they do not compute a policy, as a clause for `Unusable`, or None if they do."""
    config = policy.config
    for name, field in type(config).model_fields.items():
        if name not in _UNDERSTOOD and getattr(config, name) != field.get_default(call_default_factory=True):
            return f"network.{name} is set, and they compute plain MLPs only"
    for name, leaves in (("entities", policy.featurize.entities), ("goal", policy.featurize.goal)):
        if leaves:
            return f"network.{name} names {leaves[0]}, and they compute plain MLPs only"
    if policy.featurize.images:
        return "the observation holds an image, and they read flat vectors only"
    return _exceeded_limit(describe(policy))


def _exceeded_limit(mlp: Mlp) -> str | None:
    actor, critic = mlp.bodies[0], mlp.bodies[-1]
    if mlp.activation not in _ACTIVATIONS:
        return f"network.activation is {mlp.activation}, and they have only {', '.join(_ACTIVATIONS)}"
    if not 1 <= len(actor.hidden) <= MAX_LAYERS:
        return f"network.hidden has {len(actor.hidden)} layers, and they take 1 to {MAX_LAYERS}"
    if len(critic.hidden) != len(actor.hidden):
        return (
            f"network.critic_hidden has {len(critic.hidden)} layers and network.hidden has "
            f"{len(actor.hidden)}, and they take an actor and a critic of equal depth"
        )
    weights = sum(a * b for a, b in itertools.pairwise(widest(mlp.bodies)))
    for what, count, limit in (
        ("units in a layer of network.hidden", max(actor.hidden), MAX_WIDTH),
        ("units in a layer of network.critic_hidden", max(critic.hidden), MAX_WIDTH),
        ("observation features", widths(critic)[0], MAX_FEATURES),
        ("outputs of the network", mlp.outputs, MAX_OUTPUTS),
        ("discrete action branches", len(mlp.branches), MAX_BRANCHES),
        ("weights in the hidden layers of one network", weights, MAX_WEIGHTS),
    ):
        if count > limit:
            return f"there are {count:,} {what}, and they take at most {limit:,}"
    return None
