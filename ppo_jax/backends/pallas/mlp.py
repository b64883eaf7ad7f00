"""Describes a policy as a multilayer perceptron (MLP), all that the fused kernels compute."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Columns, Features, read_columns
from ppo_jax.policy.stages import Body


@dataclass(frozen=True)
class Mlp:
    """All that the fused kernels know of a policy.

    Attributes:
        bodies: The actor reads the first and the critic the last. Their inputs are all `Columns`.
        branches: The number of choices in each discrete branch of the action.
        continuous: The number of continuous actions.
    """

    bodies: tuple[Body, ...]
    activation: str
    branches: tuple[int, ...]
    continuous: int

    @property
    def shared(self) -> bool:
        return len(self.bodies) == 1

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

    def param_shapes(self) -> dict[str, Any]:
        """The policy's parameter tree, with a shape in place of each array."""

        def dense(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
            return {"kernel": (inputs, outputs), "bias": (outputs,)}

        shapes: dict[str, Any] = {}
        for body in self.bodies:
            layers = itertools.pairwise(widths(body))
            shapes[body.name] = {f"dense_{i}": dense(*sizes) for i, sizes in enumerate(layers)}
        return shapes | {
            "actor_head": dense(widths(self.bodies[0])[-1], self.head),
            "critic_head": dense(widths(self.bodies[-1])[-1], 1),
            "log_std": (self.continuous,),
        }


def describe(policy: Policy) -> Mlp:
    """Returns a policy as an `Mlp`. `eligibility.unsupported` says whether it is one."""
    assert isinstance(policy.network, ActorCritic)
    stages = policy.network.stages
    return Mlp(stages.bodies, stages.activation, policy.actions.branches, policy.actions.size)


def widths(body: Body) -> tuple[int, ...]:
    """Returns the width of a body's input, and then that of each hidden layer."""
    return (sum(run.width for run in body.inputs), *body.hidden)


def widest(bodies: Sequence[Body]) -> tuple[int, ...]:
    """Returns the largest of each of the `widths` among bodies of equal depth."""
    return tuple(max(layer) for layer in zip(*map(widths, bodies), strict=True))


def body_input(body: Body, features: Features) -> jax.Array:
    """Returns `[..., width]`, with each choice one-hot. The actor's input is the start of the critic's."""
    return read_columns(features, [run for run in body.inputs if isinstance(run, Columns)])
