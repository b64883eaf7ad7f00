"""Presents the fused kernels as a `Backend`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.backend import Backend, Sampled
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn, LossStats
from ppo_jax.algo.minibatches import Minibatch, TrainBatch
from ppo_jax.backends.base import Unusable
from ppo_jax.backends.pallas import acting, eligibility, scan, step_buffer, update
from ppo_jax.backends.pallas.forward import forward
from ppo_jax.backends.pallas.gradient import Gradient, Inputs, stack_coefficients, tabulate
from ppo_jax.backends.pallas.layers import Packed
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.mlp import body_input, describe
from ppo_jax.backends.pallas.ops import Slice
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features


class FusedBackend(Backend):
    """Computes an MLP policy with Pallas kernels. It raises `Unusable` for any other policy.

    Args:
        tuning: By default, one that fits the network.
        interpret: Runs the kernels' code as ordinary JAX operations, on any device.
    """

    name = "fused"

    def __init__(self, policy: Policy, tuning: Tuning | None = None, interpret: bool = False) -> None:
        super().__init__(policy)
        if reason := eligibility.unsupported(policy):
            raise Unusable(reason)
        self.mlp = mlp = describe(policy)
        self.precision = "float16"
        self.tuning = tuning or Tuning.of(mlp)
        self.interpret = interpret
        self._actor = Layout(mlp, mlp.bodies[:1], self.tuning.chunk)
        self._critic = Layout(mlp, mlp.bodies[-1:], self.tuning.chunk)
        self._both = Layout(mlp, mlp.bodies, self.tuning.chunk)

    def acting_weights(self, weights: Weights) -> acting.ActingWeights:
        return acting.prepare(self.policy, self._actor, weights)

    def act(
        self, acting_weights: acting.ActingWeights, observation: Observation, memory: jax.Array, noise: Noise
    ) -> Sampled:
        # With no moments, nothing is normalized.
        raw = body_input(self.mlp.bodies[0], self.policy.features({}, observation.obs, memory))
        action, log_prob = acting.act(
            self._actor, self.tuning, self.interpret, acting_weights, raw, observation.mask, noise
        )
        return Sampled(action, log_prob, self.policy.next_memory(observation.obs, memory, memory))

    def pack_step(self, step: Any) -> step_buffer.StepBuffer:
        return step_buffer.pack(step)

    def unpack_steps(self, packed: step_buffer.StepBuffer) -> Any:
        return step_buffer.unpack(packed)

    def head(self, params: Params, features: Features, memory: jax.Array) -> jax.Array:
        return self._outputs(self._actor, params, features, (0, self.mlp.head))

    def values(
        self,
        params: Params,
        features: Features,
        memory: jax.Array,
        rows: int,
        wanted: jax.Array | None = None,
    ) -> jax.Array:
        """Runs the critic in one piece, since no hidden layer is stored."""
        return self._outputs(self._critic, params, features, (self.mlp.value_column, 1))[:, 0]

    def scan_steps(
        self, step: Callable[[Any, Any], Any], start: Any, inputs: Any, reverse: bool = False, unroll: int = 1
    ) -> tuple[Any, Any]:
        return scan.scan_steps(step, start, inputs, reverse, self.interpret)

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        table, coefficients = tabulate(self._both, batch), stack_coefficients(hp)

        def grad(params: Params, minibatch: Minibatch) -> tuple[Params, LossStats]:
            flat, unflatten = ravel_pytree(params)
            inputs = Inputs(table, jax.tree.map(lambda x: x[None], minibatch), coefficients)
            packed = Packed.of(self._both.pack(flat), self.tuning)
            mean = self._gradient(batch, minibatch)(packed, inputs, jnp.zeros(1))
            return unflatten(self._both.unpack(mean.packed)), mean.loss_stats()

        return grad

    def run_epochs(
        self,
        params: Params,
        adam: optax.ScaleByAdamState,
        batch: TrainBatch,
        minibatches: Minibatch,
        hp: Hyperparams,
        stops_early: bool,
        with_muon: bool = False,
    ) -> UpdateState:
        inputs = Inputs(tabulate(self._both, batch), minibatches, stack_coefficients(hp))
        gradient = self._gradient(batch, minibatches)
        return update.run_epochs(gradient, ravel_pytree(params)[0], adam, inputs, stops_early, with_muon)

    def _outputs(self, layout: Layout, params: Params, features: Features, columns: Slice) -> jax.Array:
        inputs = body_input(layout.last_body, features)
        packed = Packed.of(layout.pack(ravel_pytree(params)[0]), self.tuning)
        return forward(layout, self.tuning, self.interpret, packed, inputs, columns)

    def _gradient(self, batch: TrainBatch, minibatches: Minibatch) -> Gradient:
        tiles, block = minibatches.tiles.shape[-1], batch.log_prob.shape[2]
        return Gradient(self._both, self.tuning, self.interpret, tiles, block)
