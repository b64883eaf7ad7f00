"""Describes a policy as a multilayer perceptron (MLP), all that the fused kernels compute."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ppo_jax.backends.base import Unusable
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, Columns, Features, read_columns
from ppo_jax.policy.stages import critic_hidden

# Any other network setting must be at its default, so one that is added later means XLA until it is listed.
_UNDERSTOOD = (
    *("hidden", "activation", "layer_norm", "shared", "critic_only", "log_std_init"),
    *("critic_hidden", "obs_normalization"),
    *("cnn", "channels"),  # these do nothing where no observation is an image
)


@dataclass(frozen=True)
class Mlp:
    """All that the fused kernels know of a policy.

    Attributes:
        inputs: The actor's.
        critic_only: Those that the critic reads after the actor's.
        branches: The number of choices in each discrete branch of the action.
        continuous: The number of continuous actions.
    """

    inputs: tuple[Columns, ...]
    critic_only: tuple[Columns, ...]
    hidden: tuple[int, ...]
    critic_hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    shared: bool
    branches: tuple[int, ...]
    continuous: int

    @property
    def features(self) -> int:
        return sum(run.width for run in self.inputs)

    @property
    def critic_features(self) -> int:
        return self.features + sum(run.width for run in self.critic_only)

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

    def actor_input(self, features: Features) -> jax.Array:
        """`[..., features]`, with each choice one-hot."""
        return read_columns(features, self.inputs)

    def critic_input(self, features: Features) -> jax.Array:
        """`[..., critic_features]`. The actor's input is its first columns."""
        return read_columns(features, self.inputs + self.critic_only)


def why_not_an_mlp(policy: Policy) -> str | None:
    """Returns the part of a policy that they do not compute, as a clause for `Unusable`, if it has one."""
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
    columns = policy.featurize.columns(policy.frame_stack)
    return Mlp(
        inputs=tuple(columns.pop(VECTOR)),
        critic_only=tuple(run for leaf in sorted(columns) for run in columns[leaf]),
        hidden=tuple(config.hidden),
        critic_hidden=tuple(critic_hidden(config)),
        activation=config.activation,
        layer_norm=config.layer_norm,
        shared=config.shared,
        branches=tuple(actions.branches),
        continuous=actions.size,
    )
