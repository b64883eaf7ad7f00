"""The native kernels as a `Backend`. src/kernels.cc has the other side of each call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.interpreters import mlir

from ppo_jax.algo import epochs, muon
from ppo_jax.algo.backend import Backend, Sampled, in_pieces
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn, LossStats
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows, gather
from ppo_jax.backends.native import threefry, user_encoder
from ppo_jax.backends.native.build import Library
from ppo_jax.backends.native.layout import layout_of
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features
from ppo_jax.policy.stages import Body
from ppo_jax.utils.convolutions import with_channels_last

_ABSENT = np.zeros(0, bool)  # in place of an array that this env does not have
_MUON_CONSTANTS = np.array(  # the `MuonConstants` of src/muon.h
    [muon.MOMENTUM, 1 - muon.MOMENTUM, muon.RMS, *muon.POLYNOMIAL, muon.ITERATIONS, muon.EPSILON], np.float32
)


class ActingWeights(NamedTuple):
    """What the acting kernel reads, prepared once for a whole rollout."""

    packed: jax.Array
    encoders: Params  # of a user's encoder
    obs_moments: dict[str, Moments]


class NativeBackend(Backend):
    """Computes a built-in network on the CPU, in float32, with C++ kernels that XLA calls.

    XLA computes a user's encoder, and takes the gradient of its output from the kernels.
    """

    name = "native"

    def __init__(self, policy: Policy, library: Library) -> None:
        super().__init__(policy)
        assert isinstance(policy.network, ActorCritic)
        self._network, self.library, self.build = policy.network, library, library.build
        self.layout = layout_of(policy, library.isa)
        self._has_user_encoder = self._network.encoder is not None
        self.outside_xla = not self._has_user_encoder

    def lower(self, jitted: Any, *arguments: Any) -> Any:
        rules = mlir.LoweringParameters(override_lowering_rules=(threefry.lowering_rule(self.library),))
        return jitted.trace(*arguments).lower(_private_parameters=rules)

    def acting_weights(self, weights: Weights) -> ActingWeights:
        own, encoders = user_encoder.split(weights.params)
        return ActingWeights(self._packed(own), encoders, weights.obs_moments)

    def act(
        self, acting_weights: ActingWeights, observation: Observation, memory: jax.Array, noise: Noise
    ) -> Sampled:
        packed, encoders, moments = acting_weights
        features, actions = self.policy.features(moments, observation.obs, memory), self.policy.actions
        rows, bodies = len(memory), self._network.stages.bodies
        choices = jax.ShapeDtypeStruct((rows, len(actions.branches)), np.int32)
        discrete, continuous, log_prob, recurrent = self._call(
            "act",
            (choices, _floats(rows, actions.size), _floats(rows), _floats(rows, self._network.memory_size)),
            *(packed, *self._inputs(features, memory), observation.mask, *noise),
            *self._encoder_inputs(encoders, features, bodies if bodies[-1].memory else bodies[:1]),
        )
        next_memory = self.policy.next_memory(observation.obs, memory, recurrent)
        return Sampled(Action(discrete, continuous), log_prob, next_memory)

    def head(self, params: Params, features: Features, memory: jax.Array) -> jax.Array:
        own, encoders = user_encoder.split(params)
        return self._call(
            "actor",
            _floats(len(memory), self.policy.actions.head_size),
            *(self._packed(own), *self._inputs(features, memory)),
            *self._encoder_inputs(encoders, features, self._network.stages.bodies[:1]),
        )

    def values(
        self,
        params: Params,
        features: Features,
        memory: jax.Array,
        rows: int,
        wanted: jax.Array | None = None,
    ) -> jax.Array:
        own, encoders = user_encoder.split(params)
        packed, stages = self._packed(own), self._network.stages
        bodies = stages.bodies if stages.critic_needs_actor else stages.bodies[1:]

        def critic(features: Features, memory: jax.Array, wanted: jax.Array | None = None) -> jax.Array:
            inputs = (
                *self._inputs(features, memory),
                wanted,
                *self._encoder_inputs(encoders, features, bodies),
            )
            return self._call("critic", _floats(len(memory)), packed, *inputs)

        if self._has_user_encoder:  # XLA stores its hidden layers, and the kernels store none
            return in_pieces(critic, features, memory, rows)
        return critic(features, memory, wanted)

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        fixed = self._train_arguments(batch, hp, stops_early=False)

        def encoder_inputs(encoders: Params, minibatch: Minibatch) -> list[jax.Array]:
            features = jax.tree.map(as_rows, gather(batch, minibatch.tiles).features)
            return self._encoder_inputs(encoders, features, self._network.stages.bodies)

        def kernel(own: Params, minibatch: Minibatch, inputs: list[jax.Array]) -> Any:
            encoded = inputs if self._has_user_encoder else []
            flat, stats, *encoded_grads = self._call(
                "gradient",
                (_floats(self.layout.flat_size), _floats(len(LossStats._fields)), *encoded),
                *(self._flat(own), *fixed, _scalars(minibatch), minibatch.tiles, *inputs),
            )
            return ravel_pytree(own)[1](flat), LossStats(*stats), encoded_grads

        def grad(params: Params, minibatch: Minibatch) -> tuple[Params, LossStats]:
            return kernel(params, minibatch, self._encoded_leaves(batch.features))[:2]

        def grad_with_encoder(params: Params, minibatch: Minibatch) -> tuple[Params, LossStats]:
            own, encoders = user_encoder.split(params)
            encoded, pull_back = jax.vjp(lambda encoders: encoder_inputs(encoders, minibatch), encoders)
            own_grads, stats, encoded_grads = kernel(own, minibatch, encoded)
            return user_encoder.join(own_grads, *pull_back(encoded_grads)), stats

        return with_channels_last(grad_with_encoder) if self._has_user_encoder else grad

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
        """Makes one call for all minibatches, so a small one costs no more than its arithmetic."""
        if self._has_user_encoder:
            return super().run_epochs(params, adam, batch, minibatches, hp, stops_early, with_muon)
        muon_matrices = muon.hidden_matrices(params) if with_muon else []
        count = jax.ShapeDtypeStruct((), np.int32)
        flat, mu, nu, count, totals = self._call(
            "epochs",
            (*[_floats(self.layout.flat_size)] * 3, count, _floats(1 + len(epochs.STAT_NAMES))),
            *(self._flat(params), *self._train_arguments(batch, hp, stops_early)),
            *(_scalars(minibatches), minibatches.tiles, adam.mu, adam.nu, adam.count),
            *(np.array(muon_matrices, np.int32).reshape(-1, 3), _MUON_CONSTANTS),
            *self._encoded_leaves(batch.features),
        )
        return UpdateState(flat, optax.ScaleByAdamState(count, mu, nu), totals)

    def _call(self, kernel: str, results: Any, *arguments: Any) -> Any:
        call = jax.ffi.ffi_call(self.library.target(kernel), results, vmap_method="broadcast_all")
        return call(*(_ABSENT if x is None else x for x in arguments), network=self.layout.network)

    def _flat(self, own: Params) -> jax.Array:
        flat = ravel_pytree(own)[0]
        assert len(flat) == self.layout.flat_size  # the kernels cannot check what they read
        return flat

    def _packed(self, own: Params) -> jax.Array:
        return self._call("pack", _floats(self.layout.packed_size), self._flat(own))

    def _inputs(self, features: Features, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns all flat features as one array, and the recurrent state."""
        flat = [features.vector, *(features.separate[leaf] for leaf in self.layout.flat_leaves)]
        return jnp.concatenate(flat, -1), memory[..., : self._network.memory_size]

    def _encoded_leaves(self, features: Features) -> list[jax.Array]:
        return [features.separate[leaf] for leaf in self.layout.encoded_leaves]

    def _encoder_inputs(
        self, encoders: Params, features: Features, bodies: Sequence[Body]
    ) -> list[jax.Array]:
        """Returns the last arguments of a call that runs these bodies."""
        if self._has_user_encoder:
            return user_encoder.outputs(self._network, encoders, features, bodies)
        return self._encoded_leaves(features)

    def _train_arguments(
        self, batch: TrainBatch, hp: Hyperparams, stops_early: bool
    ) -> list[jax.Array | None]:
        """Returns those from `kFeatures` to `kActive` in src/kernels.cc, for a tiled batch."""
        return [
            *self._inputs(batch.features, batch.memory[:, 0]),
            _hyperparams(hp, stops_early),
            batch.ended if self._network.memory_size else None,
            *(batch.mask, *batch.action, batch.log_prob, batch.advantage, batch.target, batch.active),
        ]


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _hyperparams(hp: Hyperparams, stops_early: bool) -> jax.Array:
    """Returns the `Hyperparams` of src/update.h."""
    kl_limit = epochs.KL_MARGIN * hp.target_kl if stops_early else np.inf
    value_clip = 0.0 if hp.value_clip is None else hp.value_clip
    traced = hp.clip, hp.entropy_coef, hp.value_coef, value_clip, hp.learning_rate, hp.max_grad_norm, kl_limit
    adam = epochs.ADAM_B1, 1 - epochs.ADAM_B1, epochs.ADAM_B2, 1 - epochs.ADAM_B2, epochs.ADAM_EPS
    return jnp.hstack([*traced, np.array(adam, np.float32)], dtype=np.float32)


def _scalars(minibatch: Minibatch) -> jax.Array:
    """Returns `[..., 3]`, the numbers of the `Minibatch` of src/update.h."""
    _, mean, factor, active_factor = minibatch
    return jnp.stack([mean, factor, active_factor], -1)
