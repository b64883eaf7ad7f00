"""The seam at which kernels enter: how a policy and its update are computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ppo_jax.algo import epochs, losses
from ppo_jax.algo.epochs import CountedState, UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn
from ppo_jax.algo.minibatches import Minibatch, TrainBatch
from ppo_jax.algo.muon import MUON
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features
from ppo_jax.utils.convolutions import with_channels_last


class Sampled(NamedTuple):
    """An action drawn for each agent of a batch."""

    action: Action
    log_prob: jax.Array
    memory: jax.Array  # after this step


class Backend:
    """Computes one policy's actions, values and updates, here with XLA and autodiff, on any device.

    The classes in `backends/` replace some of these methods with kernels, which must give the same answers
    from the same parameters, up to rounding. At start-up they are checked against this class.

    Attributes:
        name: As in the setting `kernels`.
        precision: The name of the dtype that the hidden layers are multiplied in.
        build: Identifies the machine code of kernels that XLA did not compile. Another may round differently.
        outside_xla: Whether the networks run outside XLA's generated code, which then matters little.
    """

    name = "xla"
    build: str | None = None
    outside_xla = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.precision = jnp.dtype(policy.network.dtype).name

    def lower(self, jitted: jax.stages.Wrapped, *arguments: object) -> jax.stages.Lowered:
        """Lowers the training program. A backend may use kernels in it that give the same bits as jax."""
        return jitted.lower(*arguments)

    def acting_weights(self, weights: Weights) -> Any:
        """Returns the weights in the form that `act` reads: float32 arrays, made once for a rollout."""
        return weights

    def act(self, acting_weights: Any, observation: Observation, memory: jax.Array, noise: Noise) -> Sampled:
        """Draws an action for each agent from its raw observation."""
        inference = self.policy.infer(acting_weights, observation.obs, observation.mask, memory)
        action = inference.distribution.sample(noise)
        return Sampled(action, inference.distribution.log_prob(action), inference.memory)

    def pack_step(self, step: Any) -> Any:
        """Returns one step's arrays in the form that a rollout stacks them in."""
        return step

    def unpack_steps(self, packed: Any) -> Any:
        """Undoes `pack_step`, once the steps are stacked."""
        return packed

    def head(self, params: Params, features: Features, memory: jax.Array) -> jax.Array:
        """Returns the actor's outputs for one step of a batch, as `act` computes them."""
        return self.policy.forward(params, features, memory).head

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        """Runs the networks with this `head`. XLA drops its own, unless the caller reads other outputs."""
        outputs = self.policy.forward(params, features, memory)
        return outputs._replace(head=self.head(params, features, memory))

    def values(
        self,
        params: Params,
        features: Features,
        memory: jax.Array,
        rows: int,
        wanted: jax.Array | None = None,
    ) -> jax.Array:
        """Runs the critic alone over a whole rollout. It may store hidden layers for `rows` at a time.

        Where `wanted` is false, it may skip the row and give any value.
        """
        return in_pieces(lambda *inputs: self.policy.forward(params, *inputs).value, features, memory, rows)

    def scan_steps(
        self, step: Callable[[Any, Any], Any], start: Any, inputs: Any, reverse: bool = False, unroll: int = 1
    ) -> tuple[Any, Any]:
        """Runs `jax.lax.scan` over a rollout's steps. Every array's last axis is the agents.

        `step` must be elementwise, and close over scalars only.
        """
        return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll)

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        """Returns the gradient of PPO's loss on a minibatch of the tiled `batch`, as a function."""
        grad = losses.grad_fn(self.policy, batch, hp)
        may_convolve_on_cpu = batch.features.separate and jax.default_backend() == "cpu"
        return with_channels_last(grad) if may_convolve_on_cpu else grad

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
        """Runs the epochs on PPO's loss alone and on one device, where kernels can fuse them.

        The optimizer is `ADAM`, or else `MUON`, whose state has the same form.
        """
        grad_fn = self.grad_fn(batch, hp)
        if not with_muon:
            return epochs.run_epochs(grad_fn, params, adam, minibatches, hp, stops_early)
        optimizer, start = epochs.on_flat_vectors(MUON, params), CountedState(adam.count, adam)
        final = epochs.run_epochs(grad_fn, params, start, minibatches, hp, stops_early, optimizer)
        return final._replace(opt_state=final.opt_state.inner)


def in_pieces(
    critic: Callable[[Features, jax.Array], jax.Array], features: Features, memory: jax.Array, rows: int
) -> jax.Array:
    """Returns the critic's values, and takes `rows` at a time if they divide the batch."""
    total = len(memory)
    if total <= rows or total % rows:
        return critic(features, memory)
    pieces = jax.tree.map(lambda x: x.reshape(total // rows, rows, *x.shape[1:]), (features, memory))
    return jax.lax.map(lambda piece: critic(*piece), pieces).reshape(total)
