"""Takes the critic out of a model's outputs. The graph then reads none of its weights."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.export.interface import Tensors, model_outputs
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.recurrent import Memory


def lean_outputs(
    policy: Policy, weights: Weights, inputs: Tensors, noise: Tensors | None = None
) -> dict[str, jax.Array]:
    """Computes `model_outputs` without `value`, and with zeros in the critic's part of `next_memory`.

    The memory keeps its width, so a lean model takes the same inputs as the full one.
    """
    with nn.intercept_methods(_clear_critic_memory):
        outputs = model_outputs(policy, weights, inputs, noise)
    return {name: x for name, x in outputs.items() if name != "value"}


def _clear_critic_memory(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Calls a flax method, and replaces the next state with zeros if it is the critic's recurrent layer."""
    result, module = method(*args, **kwargs), context.module
    if isinstance(module, Memory) and (module.name, context.method_name) == ("critic_memory", "__call__"):
        output, state = result
        return output, jnp.zeros_like(state)
    return result
