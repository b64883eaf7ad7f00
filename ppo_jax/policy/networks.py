"""This module holds the actor and critic networks. Module names are part of the checkpoint format."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.encoders import RELU_INIT, MakeEncoder, encode
from ppo_jax.policy.preprocessing import Features
from ppo_jax.policy.recurrent import Memory, state_size

ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu, "elu": nn.elu, "swish": nn.swish}

_MAX_LOG_STD_SHIFT = 5.0  # so that no observation, however unusual, overflows a log probability


class Outputs(NamedTuple):
    """Outputs are the results of one forward pass of both networks."""

    head: jax.Array  # [rows, head size]: logits, then means
    log_std: jax.Array  # [continuous size], or [rows, continuous size] if it depends on the state
    value: jax.Array  # [rows], in units of the reward scale
    memory: jax.Array  # [batch, memory size], after the last step


def critic_hidden(config: NetworkConfig) -> list[int]:
    """Returns the widths of the critic's dense layers."""
    return config.hidden if config.critic_hidden is None else config.critic_hidden


def state_dependent_log_std(log_std: jax.Array, shift: jax.Array) -> jax.Array:
    """Returns the learned `log_std` `[size]` plus the actor's `shift` `[rows, size]`, smoothly bounded."""
    return log_std + _MAX_LOG_STD_SHIFT * jnp.tanh(shift * (1 / _MAX_LOG_STD_SHIFT))


class Body(nn.Module):
    """A Body is the part of a network below its head: the encoders, and then the dense layers."""

    config: NetworkConfig
    hidden: tuple[int, ...]
    encoder: MakeEncoder | None
    dtype: Any

    @nn.compact
    def __call__(self, features: Features) -> jax.Array:
        x = encode(features, self.config.cnn, self.encoder, self.dtype)
        for i, width in enumerate(self.hidden):
            x = nn.Dense(width, dtype=self.dtype, kernel_init=RELU_INIT, name=f"dense_{i}")(x)
            if self.config.layer_norm:
                x = nn.LayerNorm(dtype=self.dtype, use_fast_variance=False, name=f"norm_{i}")(x)
            x = ACTIVATIONS[self.config.activation](x)
        return x


class Head(nn.Module):
    """A Head is an output layer, which accumulates in float32 whatever its input's precision."""

    size: int
    gain: float  # of the orthogonal initialization

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), (x.shape[-1], self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=jnp.float32) + bias


class ActorCritic(nn.Module):
    """An ActorCritic holds both networks. XLA drops the one whose outputs go unused.

    In a recurrent network, a head reads both its body's output and the output of the memory that the body
    feeds.
    """

    config: NetworkConfig
    head_size: int
    continuous_size: int
    dtype: Any = jnp.float32
    critic_only: tuple[str, ...] = ()
    encoder: MakeEncoder | None = None

    @property
    def memory_size(self) -> int:
        """Returns the width of the recurrent state: the actor's, then the critic's if it has its own."""
        if self.config.memory is None:
            return 0
        return state_size(self.config.memory) * (1 if self.config.shared or self.critic_only else 2)

    @nn.compact
    def __call__(self, features: Features, memory: jax.Array, ended: jax.Array | None = None) -> Outputs:
        """Runs one step of a batch, or sequences of steps.

        Args:
            features: Arrays `[rows, ...]`. For sequences, rows is `length * batch`, in order of time.
            memory: `[batch, memory size]`, before the first step.
            ended: For sequences, bool `[length, batch]`: the memory is cleared after these steps.
        """
        config, next_states = self.config, list[jax.Array]()

        def body(name: str, features: Features) -> jax.Array:
            hidden = critic_hidden(config) if name == "critic" else config.hidden
            return Body(config, tuple(hidden), self.encoder, self.dtype, name=name)(features)

        def with_memory(name: str, features: Features) -> jax.Array:
            x = body(name, features)
            if config.memory is None:
                return x
            size = state_size(config.memory)
            state = memory[:, len(next_states) * size : (len(next_states) + 1) * size]
            memory_output, next_state = Memory(config.memory, self.dtype, name=f"{name}_memory")(
                x, state, ended
            )
            next_states.append(next_state)
            return jnp.concatenate([x, memory_output.astype(x.dtype)], 1)

        if config.shared:
            actor = critic = with_memory("shared", features)
        elif not self.critic_only:
            actor, critic = with_memory("actor", features), with_memory("critic", features)
        else:
            actor = with_memory("actor", features.without(self.critic_only))
            if config.memory is not None:
                # A memory of the critic's own would carry what only it sees into the exported model.
                memory_output = jax.lax.stop_gradient(actor[:, -config.memory.size :])
                features = features._replace(vector=jnp.concatenate([features.vector, memory_output], 1))
            critic = body("critic", features)
        init = nn.initializers.constant(self.config.log_std_init)
        log_std = self.param("log_std", init, (self.continuous_size,), jnp.float32)
        if config.state_dependent_std:
            shift = Head(self.continuous_size, gain=0.01, name="log_std_head")(actor)
            log_std = state_dependent_log_std(log_std, shift)
        return Outputs(
            head=Head(self.head_size, gain=0.01, name="actor_head")(actor),
            log_std=log_std,
            value=Head(1, gain=1.0, name="critic_head")(critic)[:, 0],
            memory=jnp.concatenate(next_states, 1) if next_states else memory,
        )
