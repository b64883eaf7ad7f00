"""Which policies the kernels compute. It is a whitelist, so an option that is new to it means XLA."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.policy.features import Features
from ppo_jax.policy.policy import Policy

MAX_LAYERS = 3
MAX_WIDTH = 256
MAX_FEATURES = 256
MAX_OUTPUTS = 64
MAX_BRANCHES = 16
MAX_WEIGHTS = 100_000  # products are unrolled, and past this they take minutes to compile

_ACTIVATIONS = ("tanh", "relu")
# Any other setting must be at its default. The last two do nothing where no observation is an image.
_UNDERSTOOD = ("hidden", "activation", "shared", "log_std_init", "cnn", "channels")


class Unusable(Exception):
    """The kernels cannot serve this policy on this device. The message says why, as a clause."""


@dataclass(frozen=True)
class Mlp:
    """All that the kernels know of a policy."""

    features: int
    hidden: tuple[int, ...]
    activation: str
    shared: bool
    branches: tuple[int, ...]
    continuous: int

    @property
    def bodies(self) -> tuple[str, ...]:
        """Their names among the parameters. The actor reads the first and the critic the last."""
        return ("shared",) if self.shared else ("actor", "critic")

    @property
    def logits(self) -> int:
        return sum(self.branches)

    @property
    def head(self) -> int:
        return self.logits + self.continuous

    @property
    def value_column(self) -> int:
        """Where the value is among the outputs of the critic's body."""
        return self.head if self.shared else 0

    @property
    def outputs(self) -> int:
        return max(self.head, self.value_column + 1)

    @property
    def hidden_weights(self) -> int:
        return sum(a * b for a, b in itertools.pairwise((self.features, *self.hidden)))

    def param_shapes(self) -> dict[str, Any]:
        def dense(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
            return {"kernel": (inputs, outputs), "bias": (outputs,)}

        sizes = itertools.pairwise((self.features, *self.hidden))
        body = {f"dense_{i}": dense(*pair) for i, pair in enumerate(sizes)}
        return dict.fromkeys(self.bodies, body) | {
            "actor_head": dense(self.hidden[-1], self.head),
            "critic_head": dense(self.hidden[-1], 1),
            "log_std": (self.continuous,),
        }


def describe(policy: Policy) -> Mlp:
    """Raises `Unusable` unless the policy is a plain MLP within the kernels' limits."""
    config = policy.config
    for name, field in type(config).model_fields.items():
        if name not in _UNDERSTOOD and getattr(config, name) != field.get_default(call_default_factory=True):
            raise Unusable(f"network.{name} is set, and they compute plain MLPs only")
    if config.activation not in _ACTIVATIONS:
        raise Unusable(f"network.activation is {config.activation}, and they have tanh and relu only")
    if not 1 <= len(config.hidden) <= MAX_LAYERS:
        raise Unusable(f"network.hidden has {len(config.hidden)} layers, and they take 1 to {MAX_LAYERS}")
    weights = jax.eval_shape(lambda: policy.init(jax.random.key(0)))
    features = feature_shapes(policy, weights.obs_moments)
    if policy.memory_size or policy.sequence_length != 1 or len(jax.tree.leaves(features)) != 1:
        raise Unusable("the observation holds an image, and they read one flat vector only")
    actions = policy.actions
    width, hidden = features.vector.shape[1], tuple(config.hidden)
    mlp = Mlp(width, hidden, config.activation, config.shared, tuple(actions.branches), actions.size)
    if jax.tree.map(lambda x: x.shape, weights.params) != mlp.param_shapes():
        raise Unusable("the parameters are not those of a plain MLP")
    for what, found, limit in (
        ("units in a layer of network.hidden", max(hidden), MAX_WIDTH),
        ("observation features", width, MAX_FEATURES),
        ("outputs of the network", mlp.outputs, MAX_OUTPUTS),
        ("discrete action branches", len(mlp.branches), MAX_BRANCHES),
        ("weights in the hidden layers of one network", mlp.hidden_weights, MAX_WEIGHTS),
    ):
        if not found <= limit:
            raise Unusable(f"there are {found:,} {what}, and they take at most {limit:,}")
    return mlp


def feature_shapes(policy: Policy, obs_moments: Any) -> Features:
    """The shapes of what the networks read of one observation."""

    def featurize(obs_moments: Any) -> Features:
        leaves = spaces.leaves(policy.spec.observation_space, "obs")
        obs = {name: jnp.zeros((1, *(x.shape or ())), spaces.dtype_of(x)) for name, x in leaves.items()}
        return policy.featurize(obs_moments, obs)

    shapes: Features = jax.eval_shape(featurize, obs_moments)
    return shapes
