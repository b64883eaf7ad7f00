"""This module describes a policy as a multilayer perceptron (MLP), which is all that kernels compute."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.backends.base import Unusable
from ppo_jax.policy.networks import critic_hidden
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Features

# Any other network setting must be at its default, so one that is added later means XLA until it is listed.
_UNDERSTOOD = (
    *("hidden", "activation", "layer_norm", "shared", "critic_only", "log_std_init"),
    *("critic_hidden", "obs_normalization"),
    *("cnn", "channels"),  # these do nothing where no observation is an image
)


@dataclass(frozen=True)
class Mlp:
    """An Mlp is all that kernels know of a policy.

    Attributes:
        features: The width of the actor's input.
        critic_only: The name and width of each leaf that the critic reads after the actor's input.
        branches: The number of choices in each discrete branch of the action.
        continuous: The number of continuous actions.
    """

    features: int
    critic_only: tuple[tuple[str, int], ...]
    hidden: tuple[int, ...]
    critic_hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    shared: bool
    branches: tuple[int, ...]
    continuous: int

    @property
    def critic_features(self) -> int:
        return self.features + sum(width for _, width in self.critic_only)

    @property
    def bodies(self) -> tuple[str, ...]:
        """The bodies' names among the parameters. The actor reads the first and the critic the last."""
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

    def widths(self, body: str) -> tuple[int, ...]:
        """The width of a body's input, and then that of each hidden layer."""
        if body == "critic":
            return (self.critic_features, *self.critic_hidden)
        return (self.features, *self.hidden)

    def widest(self, bodies: Sequence[str]) -> tuple[int, ...]:
        """The largest of each of the `widths` among bodies of equal depth."""
        return tuple(max(widths) for widths in zip(*map(self.widths, bodies), strict=True))

    def param_shapes(self) -> dict[str, Any]:
        """The policy's parameter tree, with a shape in place of each array."""

        def dense(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
            return {"kernel": (inputs, outputs), "bias": (outputs,)}

        shapes: dict[str, Any] = {}
        for body in self.bodies:
            for i, (inputs, outputs) in enumerate(itertools.pairwise(self.widths(body))):
                shapes.setdefault(body, {})[f"dense_{i}"] = dense(inputs, outputs)
                if self.layer_norm:
                    shapes[body][f"norm_{i}"] = {"scale": (outputs,), "bias": (outputs,)}
        return shapes | {
            "actor_head": dense(self.widths(self.bodies[0])[-1], self.head),
            "critic_head": dense(self.widths(self.bodies[-1])[-1], 1),
            "log_std": (self.continuous,),
        }

    def critic_input(self, features: Features) -> jax.Array:
        """`[..., critic_features]`. The actor's input is its first columns."""
        return jnp.concatenate(
            [features.vector, *(features.separate[name] for name, _ in self.critic_only)], -1
        )


def why_not_an_mlp(policy: Policy) -> str | None:
    """Returns the part of a policy that no kernels compute, as a clause for `Unusable`, if it has one."""
    config = policy.config
    for name, field in type(config).model_fields.items():
        if name not in _UNDERSTOOD and getattr(config, name) != field.get_default(call_default_factory=True):
            return f"network.{name} is set, and they compute plain MLPs only"
    return (
        "the observation holds an image, and they read flat vectors only" if policy.featurize.images else None
    )


def describe(policy: Policy) -> Mlp:
    """Returns the policy as an `Mlp`, or raises `Unusable`."""
    if reason := why_not_an_mlp(policy):
        raise Unusable(reason)
    config, actions = policy.config, policy.actions
    features = jax.eval_shape(lambda: policy.blank_features(1))
    return Mlp(
        features=features.vector.shape[1],
        critic_only=tuple((name, x.shape[1]) for name, x in sorted(features.separate.items())),
        hidden=tuple(config.hidden),
        critic_hidden=tuple(critic_hidden(config)),
        activation=config.activation,
        layer_norm=config.layer_norm,
        shared=config.shared,
        branches=tuple(actions.branches),
        continuous=actions.size,
    )
