"""Runs a user's encoder in XLA, below the stages that the kernels compute."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from ppo_jax.policy.encoders import ENCODER, user_encoder_input
from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.policy import Params
from ppo_jax.policy.preprocessing import Features, flattened
from ppo_jax.policy.stages import Body, UserEncoder


def split(params: Params) -> tuple[Params, Params]:
    """Returns the parameters of the built-in stages, and those of the encoders, each as a tree."""
    by_path = traverse_util.flatten_dict(params)
    encoders = {path: x for path, x in by_path.items() if path[1:2] == (ENCODER,)}
    own = {path: x for path, x in by_path.items() if path not in encoders}
    return traverse_util.unflatten_dict(own), traverse_util.unflatten_dict(encoders)


def join(own: Params, encoders: Params) -> Params:
    """Undoes `split`."""
    return traverse_util.unflatten_dict(
        traverse_util.flatten_dict(own) | traverse_util.flatten_dict(encoders)
    )


def outputs(
    network: ActorCritic, encoders: Params, features: Features, wanted: Sequence[Body]
) -> list[jax.Array]:
    """Returns the encoder's output for each body, float32 `[rows, width]`. It is empty unless `wanted`."""

    def output(body: Body) -> jax.Array:
        stage = body.inputs[-1]
        assert network.encoder and isinstance(stage, UserEncoder)
        variables = {"params": encoders.get(body.name, {}).get(ENCODER, {})}
        obs = user_encoder_input(features.without(stage.hidden_leaves))
        return jnp.asarray(network.encoder().apply(variables, obs), jnp.float32)

    return [output(body) if body in wanted else jnp.zeros(0) for body in network.stages.bodies]


class StandIn(nn.Module):
    """Replaces the user's encoder in the start-up check, since made-up weights may not suit it."""

    width: int

    @nn.compact
    def __call__(self, obs: jax.Array | dict[str, jax.Array]) -> jax.Array:
        few = [flattened(x)[:, :8] for x in jax.tree.leaves(obs)]
        return nn.Dense(self.width)(jnp.concatenate(few, 1))
