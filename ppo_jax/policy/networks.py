"""The actor and the critic. Module names are part of the checkpoint format."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.network import NetworkConfig
from ppo_jax.policy.features import Features

ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu, "elu": nn.elu, "swish": nn.swish}


class Outputs(NamedTuple):
    head: jax.Array  # [rows, head size]: logits, then means
    log_std: jax.Array  # [continuous size]
    value: jax.Array  # [rows], in units of the reward scale
    memory: jax.Array  # [batch, memory size], after the last step


class Body(nn.Module):
    config: NetworkConfig
    dtype: Any

    @nn.compact
    def __call__(self, features: Features) -> jax.Array:
        x = features.vector
        for i, width in enumerate(self.config.hidden):
            init = nn.initializers.orthogonal(math.sqrt(2))
            x = nn.Dense(width, dtype=self.dtype, kernel_init=init, name=f"dense_{i}")(x)
            x = ACTIVATIONS[self.config.activation](x)
        return x


class Head(nn.Module):
    """A dense layer whose sums are float32 whatever its input's precision."""

    size: int
    gain: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), (x.shape[-1], self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=jnp.float32) + bias


class ActorCritic(nn.Module):
    """Both networks. XLA drops whichever one's outputs go unused."""

    config: NetworkConfig
    head_size: int
    continuous_size: int
    dtype: Any = jnp.float32

    @property
    def memory_size(self) -> int:
        return 0

    @nn.compact
    def __call__(self, features: Features, memory: jax.Array, ended: jax.Array | None = None) -> Outputs:
        """Runs one step of a batch, or sequences of steps.

        Args:
            features: Arrays `[rows, ...]`. For sequences, rows is `length * batch`, in order of time.
            memory: `[batch, memory size]`, before the first step.
            ended: For sequences, bool `[length, batch]`: the memory is cleared after these steps.
        """
        if self.config.shared:
            actor = critic = Body(self.config, self.dtype, name="shared")(features)
        else:
            actor = Body(self.config, self.dtype, name="actor")(features)
            critic = Body(self.config, self.dtype, name="critic")(features)
        init = nn.initializers.constant(self.config.log_std_init)
        return Outputs(
            head=Head(self.head_size, gain=0.01, name="actor_head")(actor),
            log_std=self.param("log_std", init, (self.continuous_size,), jnp.float32),
            value=Head(1, gain=1.0, name="critic_head")(critic)[:, 0],
            memory=memory,
        )
