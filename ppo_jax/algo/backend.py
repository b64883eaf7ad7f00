"""This module holds the seam where kernels enter: how the networks and their update are computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import epochs
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import LossStats, ppo_loss
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows, gather
from ppo_jax.backends.convolutions import with_channels_last
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features

GradFn = Callable[[Params, Minibatch], tuple[Params, LossStats]]


class Sampled(NamedTuple):
    """A Sampled holds an action drawn for each agent of a batch."""

    action: Action
    log_prob: jax.Array
    memory: jax.Array  # after this step


class Backend:
    """A Backend computes a policy's actions, values and updates.

    This class does so with XLA and autodiff, for any network on any device. A subclass replaces methods with
    kernels that give the same answers from the same parameters.

    Attributes:
        build: Identifies the machine code of kernels that XLA did not compile. Another may round differently.
    """

    name = "xla"
    build: str | None = None

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def lower(self, jitted: Any, *arguments: Any) -> Any:
        """Lowers the training program. A backend may use kernels in it that give the same bits as jax."""
        return jitted.lower(*arguments)

    def acting_weights(self, weights: Weights) -> Any:
        """Returns the weights in the form that `act` reads: float32 arrays, made once for a rollout."""
        return weights

    def act(self, acting_weights: Any, observation: Observation, memory: jax.Array, noise: Noise) -> Sampled:
        """Draws an action for each agent from its raw observation."""
        inference = self.policy.infer(acting_weights, observation.obs, observation.mask, memory, self.forward)
        action = inference.distribution.sample(noise)
        return Sampled(action, inference.distribution.log_prob(action), inference.memory)

    def pack_step(self, step: Any) -> Any:
        """Returns one step's arrays in the form that a rollout stacks them in."""
        return step

    def unpack_steps(self, packed: Any) -> Any:
        """Undoes `pack_step`, once the steps are stacked."""
        return packed

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        """One step of a batch, for acting. Its `value` goes unused."""
        return self.policy.forward(params, features, memory)

    def values(self, params: Params, features: Features, memory: jax.Array, rows: int) -> jax.Array:
        """The critic alone over a whole rollout, in pieces of `rows` that bound the memory it takes."""

        def piece(inputs: tuple[Features, jax.Array]) -> jax.Array:
            return self.policy.forward(params, *inputs).value

        total = len(memory)
        if total <= rows or total % rows:
            return piece((features, memory))
        pieces = jax.tree.map(lambda x: x.reshape(total // rows, rows, *x.shape[1:]), (features, memory))
        return jax.lax.map(piece, pieces).reshape(total)

    def scan_steps(
        self, step: Callable[[Any, Any], Any], start: Any, inputs: Any, reverse: bool = False, unroll: int = 1
    ) -> tuple[Any, Any]:
        """Runs `jax.lax.scan` over a rollout's steps. Every array's last axis is the agents.

        `step` must be elementwise, and close over scalars only.
        """
        return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll)

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        """The loss's gradient on minibatches of tiled `samples`. Made once per iteration."""
        batch = batch._replace(memory=batch.memory[:, :1])  # a sequence needs only its first

        def loss(params: Params, minibatch: Minibatch) -> tuple[jax.Array, LossStats]:
            chosen = gather(batch, minibatch.tiles)
            rows = jax.tree.map(as_rows, chosen)
            outputs = self.policy.forward(params, rows.features, chosen.memory[0], chosen.ended)
            distribution = self.policy.distribution(outputs, rows.mask)
            log_ratio = distribution.log_prob(rows.action) - rows.log_prob
            advantage = (rows.advantage - minibatch.advantage_mean) * minibatch.advantage_factor
            weight = None if rows.active is None else rows.active * minibatch.active_factor
            return ppo_loss(
                log_ratio, advantage, distribution.entropy(), outputs.value - rows.target, hp, weight
            )

        grad = jax.grad(loss, has_aux=True)
        return with_channels_last(grad) if batch.features.apart and jax.default_backend() == "cpu" else grad

    def run_epochs(
        self,
        params: Params,
        adam: optax.ScaleByAdamState,
        batch: TrainBatch,
        minibatches: Minibatch,
        hp: Hyperparams,
        stops_early: bool,
    ) -> UpdateState:
        """Runs a whole update on PPO's loss alone, on one device. See `epochs.run_epochs`."""
        flat_params, unflatten = ravel_pytree(params)
        grad_fn = self.grad_fn(batch, hp)

        def flat_grad(state: UpdateState, minibatch: Minibatch) -> tuple[jax.Array, LossStats]:
            grads, stats = grad_fn(unflatten(state.params), minibatch)
            return ravel_pytree(grads)[0], stats

        return epochs.run_epochs(
            UpdateState.start(flat_params, adam), minibatches, flat_grad, hp, stops_early
        )
