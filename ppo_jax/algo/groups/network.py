"""The group critic's network. Module names are part of the checkpoint format.

It encodes each member, and takes means over a group. So the order of the members does not matter, there may
be any number, and its cost grows only with that number.
"""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.policy import stages
from ppo_jax.policy.encoders import RELU_INIT
from ppo_jax.policy.networks import ActorCritic, DenseLayers
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Features, flattened, scale_bytes

_WIDTHS = 64, 128  # the least and the most. Between them it follows the policy's own critic.
_SMALL_SCENE = 16  # up to here, adding each member to all its group is faster than a scatter


class Estimates(NamedTuple):
    """The network's outputs for each member, `[scenes, members]`, in units of the reward scale."""

    value: jax.Array  # what seeing the group adds to the value of the member's own critic
    baseline: jax.Array  # what the actions of the other members add to that
    group_value: jax.Array  # the group's rewards alone, whether or not this member is present


class GroupNetwork(nn.Module):
    """All its heads start at 0, so at first each agent's own critic decides alone."""

    policy: Policy

    @nn.compact
    def __call__(
        self,
        features: Features,
        memory: jax.Array,
        state: jax.Array,
        action: jax.Array,
        group: jax.Array,
        present: jax.Array,
    ) -> Estimates:
        """Judges some scenes.

        Args:
            features: `[scenes * members, ...]`, as the policy's networks get them.
            memory, action: `[scenes, members, width]`. A discrete action is one-hot.
            state: The env's, normalized, `[scenes, width]`. The width may be 0.
            group, present: `[scenes, members]`.
        """
        least, most = _WIDTHS
        width = min(max([least, *stages.critic_hidden(self.policy.config)]), most)

        def layer(name: str, *inputs: jax.Array) -> jax.Array:
            """A dense layer with a ReLU, whose inputs need only broadcast against each other."""
            products = (
                nn.Dense(
                    width, use_bias=not i, kernel_init=nn.initializers.lecun_normal(), name=f"{name}_{i}"
                )(x)
                for i, x in enumerate(inputs)
                if x.shape[-1]
            )
            return nn.relu(sum(products))

        def head(name: str, x: jax.Array) -> jax.Array:
            return nn.Dense(1, kernel_init=nn.initializers.zeros, name=f"{name}_head")(x)[..., 0]

        member = self._encoded(features, width).reshape(*group.shape, width)
        member = layer("member", member, memory) if memory.shape[-1] else member
        count = _group_sums(jnp.ones((*group.shape, 1)), group, present)
        size = jnp.concatenate([jnp.log1p(count), count > 0], -1)
        mean = _group_sums(member, group, present) / jnp.maximum(count, 1)
        whole = layer("group", mean, size, state[:, None])
        own = layer("value", member, whole)

        acting = layer("acting", member, action)
        others = _group_sums(acting, group, present) - acting * present[..., None]
        countered = layer("baseline", own, others / jnp.maximum(count - 1, 1))
        return Estimates(head("value", own), head("baseline", countered), head("group_value", whole))

    def _encoded(self, features: Features, width: int) -> jax.Array:
        """Reads what each member's own critic does, through encoders of the same kinds."""
        network = self.policy.network
        if not isinstance(network, ActorCritic):
            leaves = [flattened(scale_bytes(x)) for x in jax.tree.leaves(features)]
            return nn.relu(nn.Dense(width, kernel_init=RELU_INIT, name="encoder")(jnp.concatenate(leaves, 1)))
        critic = network.stages.bodies[-1]
        inputs = tuple(x for x in critic.inputs if not isinstance(x, stages.ActorMemory))
        body = dataclasses.replace(critic, inputs=inputs, hidden=(width,), memory=None)
        return DenseLayers(network.stages, body, network.encoder, jnp.float32, name="encoder")(features, None)


def first_members(group: jax.Array) -> jax.Array:
    """Returns the place of the first member of each agent's group. An agent of group 0 is alone."""
    places = jnp.arange(group.shape[-1])
    return jnp.where(group != 0, (group[..., None] == group[..., None, :]).argmax(-1), places)


def _group_sums(x: jax.Array, group: jax.Array, present: jax.Array) -> jax.Array:
    """Returns for each agent the sum of `x` `[scenes, members, width]` over its group's present members."""
    x, first = jnp.where(present[..., None], x, 0.0), first_members(group)
    if group.shape[1] <= _SMALL_SCENE:
        parts = [
            jnp.where((first == first[:, i, None])[..., None], x[:, i, None], 0) for i in range(x.shape[1])
        ]
        return functools.reduce(jnp.add, parts)
    return jax.vmap(lambda x, first: jax.ops.segment_sum(x, first, len(x))[first])(x, first)
