"""The backend that serves any network on any device, with XLA and autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Backend, Sampled
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.backends.convolutions import with_channels_last
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features


class XlaBackend(Backend):
    """Computes a policy as flax defines it. It is the reference for the other backends."""

    name = "xla"
    build: str | None = None
    outside_xla = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.precision = jnp.dtype(policy.network.dtype).name

    def lower(self, jitted: Any, *arguments: Any) -> Any:
        return jitted.lower(*arguments)

    def acting_weights(self, weights: Weights) -> Any:
        return weights

    def act(self, acting_weights: Any, observation: Observation, memory: jax.Array, noise: Noise) -> Sampled:
        inference = self.policy.infer(acting_weights, observation.obs, observation.mask, memory, self.forward)
        action = inference.distribution.sample(noise)
        return Sampled(action, inference.distribution.log_prob(action), inference.memory)

    def pack_step(self, step: Any) -> Any:
        return step

    def unpack_steps(self, packed: Any) -> Any:
        return packed

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        return self.policy.forward(params, features, memory)

    def head(self, params: Params, features: Features, memory: jax.Array) -> jax.Array:
        """Returns the actor's outputs alone, which a backend may give without tracing the whole network."""
        return self.forward(params, features, memory).head

    def values(
        self,
        params: Params,
        features: Features,
        memory: jax.Array,
        rows: int,
        wanted: jax.Array | None = None,
    ) -> jax.Array:
        return in_pieces(lambda *inputs: self.policy.forward(params, *inputs).value, features, memory, rows)

    def scan_steps(
        self, step: Callable[[Any, Any], Any], start: Any, inputs: Any, reverse: bool = False, unroll: int = 1
    ) -> tuple[Any, Any]:
        return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll)

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        grad = super().grad_fn(batch, hp)
        may_convolve_on_cpu = batch.features.separate and jax.default_backend() == "cpu"
        return with_channels_last(grad) if may_convolve_on_cpu else grad


def in_pieces(
    critic: Callable[[Features, jax.Array], jax.Array], features: Features, memory: jax.Array, rows: int
) -> jax.Array:
    """Returns the critic's values, and takes `rows` at a time if they divide the batch."""
    total = len(memory)
    if total <= rows or total % rows:
        return critic(features, memory)
    pieces = jax.tree.map(lambda x: x.reshape(total // rows, rows, *x.shape[1:]), (features, memory))
    return jax.lax.map(lambda piece: critic(*piece), pieces).reshape(total)
