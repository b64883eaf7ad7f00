"""The actor and critic networks. Module names are part of the checkpoint format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax.policy.encoders import RELU_INIT, Encoded, MakeEncoder
from ppo_jax.policy.preprocessing import Features
from ppo_jax.policy.recurrent import Memory, remember, state_size
from ppo_jax.policy.stages import GOAL_CODE, Body, Stages

ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu, "elu": nn.elu, "swish": nn.swish}

_MAX_LOG_STD_SHIFT = 5.0  # so that no observation, however unusual, overflows a log probability


class Outputs(NamedTuple):
    """The results of one forward pass of both networks."""

    head: jax.Array  # [rows, head size]: logits, then means
    log_std: jax.Array  # [continuous size], or [rows, continuous size] if it depends on the state
    value: jax.Array  # [rows], in units of the reward scale
    memory: jax.Array  # [batch, memory size], after the last step


def state_dependent_log_std(log_std: jax.Array, shift: jax.Array) -> jax.Array:
    """Returns the learned `log_std` `[size]` plus the actor's `shift` `[rows, size]`, smoothly bounded."""
    return log_std + _MAX_LOG_STD_SHIFT * jnp.tanh(shift * (1 / _MAX_LOG_STD_SHIFT))


def _mixed(parts: jax.Array, code: jax.Array) -> jax.Array:
    """Returns the output of a layer whose weights a goal's `code` generates. See `Body.goal`.

    Mixing the outputs of all `W`, which are the `parts`, is the same as mixing the weights, and needs no
    matrix for each sample.
    """
    width = parts.shape[1] // (1 + GOAL_CODE)
    first, *others = (parts[:, k * width : (k + 1) * width] for k in range(1 + GOAL_CODE))
    return sum((code[:, k : k + 1] * part for k, part in enumerate(others)), first)


class DenseLayers(nn.Module):
    """A body's encoders, and then its dense layers."""

    stages: Stages
    body: Body
    encoder: MakeEncoder | None
    dtype: Any

    @nn.compact
    def __call__(
        self,
        features: Features,
        actor_memory: jax.Array | None,
        recall: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """`recall` runs the body's memory, and is called only if that comes first."""
        body = self.body
        encoded = Encoded(features, body.inputs, self.dtype, self.encoder, actor_memory)
        if not body.hidden:
            return encoded.side_by_side(body.inputs)
        if body.memory_is_first:
            assert recall
            encoded.add(body.sources[-1], recall(encoded.side_by_side(body.inputs)))
        outputs = [*body.hidden[:-1], body.hidden[-1] * (1 + GOAL_CODE if body.goal else 1)]
        x = encoded.dense(body.sources, outputs[0], "dense_0")
        for i, width in enumerate(outputs):
            if i:
                x = nn.Dense(width, dtype=self.dtype, kernel_init=RELU_INIT, name=f"dense_{i}")(x)
            if body.goal and i == len(outputs) - 1:
                x = _mixed(x, jnp.tanh(encoded.dense(body.goal, GOAL_CODE, "goal")))
            if self.stages.layer_norm:
                x = nn.LayerNorm(dtype=self.dtype, use_fast_variance=False, name=f"norm_{i}")(x)
            x = ACTIVATIONS[self.stages.activation](x)
        return x


class Head(nn.Module):
    """An output layer, which accumulates in float32 whatever its input's precision."""

    size: int
    gain: float  # of the orthogonal initialization

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), (x.shape[-1], self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=jnp.float32) + bias


class ActorCritic(nn.Module):
    """The flax module of both networks. XLA drops the one whose outputs go unused."""

    stages: Stages
    log_std_init: float
    dtype: Any = jnp.float32
    encoder: MakeEncoder | None = None
    critic_head_gain: float = 1.0

    @property
    def memory_size(self) -> int:
        """Returns the width of the recurrent state: the actor's, then the critic's if it has its own."""
        return sum(state_size(body.memory) for body in self.stages.bodies if body.memory)

    @nn.compact
    def __call__(self, features: Features, memory: jax.Array, ended: jax.Array | None = None) -> Outputs:
        """Runs one step of a batch, or sequences of steps.

        Args:
            features: Arrays `[rows, ...]`. For sequences, rows is `length * batch`, in order of time.
            memory: `[batch, memory size]`, before the first step.
            ended: For sequences, bool `[length, batch]`: the memory is cleared after these steps.
        """
        stages = self.stages

        # The bodies with a memory come first. A critic without one may read the actor's.
        memories = {
            x.name: Memory(x.memory, self.dtype, name=f"{x.name}_memory") for x in stages.bodies if x.memory
        }
        width = self.memory_size // max(len(memories), 1)
        states = {name: memory[:, i * width : (i + 1) * width] for i, name in enumerate(memories)}
        remembered: dict[str, jax.Array] = {}

        def recall(inputs: dict[str, jax.Array]) -> None:
            layers, before = [memories[name] for name in inputs], [states[name] for name in inputs]
            results = remember(layers, list(inputs.values()), before, ended)
            for (name, x), (output, state) in zip(inputs.items(), results, strict=True):
                remembered[name], states[name] = output.astype(x.dtype), state

        def dense_layers(body: Body) -> jax.Array:
            def recall_first(x: jax.Array) -> jax.Array:
                recall({body.name: x})
                return remembered[body.name]

            layers = DenseLayers(stages, body, self.encoder, self.dtype, name=body.name)
            return layers(features, remembered.get("actor"), recall_first)

        tops = {body.name: dense_layers(body) for body in stages.bodies if body.memory}
        recall(last := {name: x for name, x in tops.items() if name not in remembered})
        tops |= {name: jnp.concatenate([x, remembered[name]], 1) for name, x in last.items()}
        outputs = [tops[body.name] if body.memory else dense_layers(body) for body in stages.bodies]
        actor, critic = outputs[0], outputs[-1]
        init = nn.initializers.constant(self.log_std_init)
        log_std = self.param("log_std", init, (stages.continuous_size,), jnp.float32)
        if stages.state_dependent_std:
            shift = Head(stages.continuous_size, gain=0.01, name="log_std_head")(actor)
            log_std = state_dependent_log_std(log_std, shift)
        return Outputs(
            head=Head(stages.head_size, gain=0.01, name="actor_head")(actor),
            log_std=log_std,
            value=Head(1, gain=self.critic_head_gain, name="critic_head")(critic)[:, 0],
            memory=jnp.concatenate(list(states.values()), 1) if states else memory,
        )
