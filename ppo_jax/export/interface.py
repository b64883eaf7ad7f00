"""Defines the inputs and outputs of a policy's model, as the function that is exported."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.policy import distributions, entities, normalizer
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Forward, Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features

Tensors = Mapping[str, Any]  # numpy's or jax's


def model_inputs(policy: Policy) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of each of the model's inputs, without the batch axis."""
    leaves = policy.featurize.leaves
    inputs = {
        name: jax.ShapeDtypeStruct(leaves[name].shape, spaces.dtype_of(leaves[name]))
        for name in policy.actor_inputs
    }
    if policy.spec.masked:
        inputs["action_mask"] = jax.ShapeDtypeStruct((sum(policy.actions.branches),), bool)
    if policy.memory_size:
        inputs["memory"] = jax.ShapeDtypeStruct((policy.memory_size,), jnp.float32)
    return inputs


def model_outputs(
    policy: Policy,
    weights: Weights,
    inputs: Tensors,
    noise: Tensors | None = None,
    forward: Forward | None = None,
) -> dict[str, jax.Array]:
    """Computes the outputs that docs/onnx.md lists, with the same inference that acts in training.

    The ONNX graph is lowered from this function, and verified against it.

    Args:
        inputs: `[batch, ...]`, named as in `model_inputs`.
        noise: `uniform` `[batch, sum of branches]` and `normal` `[batch, continuous size]`. Without it there
            are no sampled outputs.
        forward: A back end's forward pass, to use in place of the flax networks.
    """
    batch = next(iter(inputs.values())).shape[0]
    # Critic-only parts of the observation are not inputs, and no exported output depends on them.
    obs = policy.featurize.blank_obs(batch, inputs)
    memory = inputs["memory"] if policy.memory_size else policy.initial_memory(batch)
    inference = policy.infer(weights, obs, inputs.get("action_mask"), memory, forward)
    distribution, actions = inference.distribution, policy.actions
    outputs = actions.to_env(distribution.mode())
    if noise is not None:
        draw = distributions.Noise(distributions.gumbel_from_uniform(noise["uniform"]), noise["normal"])
        outputs |= {f"sampled_{name}": x for name, x in actions.to_env(distribution.sample(draw)).items()}
    if not policy.privileged:
        outputs["value"] = inference.value
    if actions.branches:
        outputs["action_probs"] = distribution.probs()
    if actions.size:
        outputs["action_mean"] = actions.in_env_units(distribution.mean)
        std = actions.scale * jnp.exp(distribution.log_std)
        outputs["action_std"] = jnp.broadcast_to(std, distribution.mean.shape)
    if policy.memory_size:
        outputs["next_memory"] = inference.memory
    return outputs


def forward_on_sorted_lists(policy: Policy, params: Params, features: Features, memory: jax.Array) -> Outputs:
    """Runs the networks so that the order of a list's objects does not even change how they round."""
    lists = {name: entities.in_one_order(features.separate[name]) for name in policy.featurize.entities}
    return policy.forward(params, features._replace(separate=features.separate | lists), memory)


def output_units(policy: Policy, weights: Weights) -> dict[str, float]:
    """Returns the natural scale of the outputs whose names start with each key.

    Verification measures errors in these units, since rescaling an output rescales its rounding errors too,
    however near 0 the output is.
    """
    returns: normalizer.Moments = weights.return_moments
    return {
        "value": float(np.sqrt(returns.var + np.square(returns.mean))),
        "action_probs": 1.0,
        "action": float(policy.actions.scale.max(initial=1)),
    }
