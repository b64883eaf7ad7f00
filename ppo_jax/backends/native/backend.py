"""This module holds the native kernels as a `Backend`. src/kernels.cc has the other side of each call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.interpreters import mlir

from ppo_jax.algo import epochs
from ppo_jax.algo.backend import GradFn, Sampled
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch, TrainBatch
from ppo_jax.backends.mlp import describe
from ppo_jax.backends.native import threefry
from ppo_jax.backends.native.build import Library
from ppo_jax.backends.native.layout import network_array
from ppo_jax.backends.xla import XlaBackend
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features

_ABSENT = np.zeros(0, bool)  # in place of an array that this env does not have


class ActingWeights(NamedTuple):
    """ActingWeights holds what the acting kernel reads, prepared once for a whole rollout."""

    params: jax.Array  # flat
    obs_moments: dict[str, Moments]


class NativeBackend(XlaBackend):
    """A NativeBackend computes an MLP policy on the CPU, in float32, with C++ kernels that XLA calls."""

    name = "native"
    outside_xla = True

    def __init__(self, policy: Policy, library: Library) -> None:
        super().__init__(policy)
        self.mlp, self.library = describe(policy), library
        self.build, self._network = library.build, network_array(self.mlp)

    def lower(self, jitted: Any, *arguments: Any) -> Any:
        rules = mlir.LoweringParameters(override_lowering_rules=(threefry.lowering_rule(self.library),))
        return jitted.trace(*arguments).lower(_private_parameters=rules)

    def _call(self, kernel: str, results: Any, *arguments: Any) -> Any:
        call = jax.ffi.ffi_call(self.library.target(kernel), results, vmap_method="broadcast_all")
        return call(*arguments, network=self._network)

    def acting_weights(self, weights: Weights) -> ActingWeights:
        return ActingWeights(_flat(weights.params), weights.obs_moments)

    def act(
        self, acting_weights: ActingWeights, observation: Observation, memory: jax.Array, noise: Noise
    ) -> Sampled:
        features = self.mlp.actor_input(
            self.policy.features(acting_weights.obs_moments, observation.obs, memory)
        )
        rows, mask = len(features), _ABSENT if observation.mask is None else observation.mask
        choices = jax.ShapeDtypeStruct((rows, len(self.mlp.branches)), np.int32)
        results = choices, _floats(rows, self.mlp.continuous), _floats(rows)
        discrete, continuous, log_prob = self._call(
            "act", results, acting_weights.params, features, mask, *noise
        )
        next_memory = self.policy.next_memory(observation.obs, memory, memory)
        return Sampled(Action(discrete, continuous), log_prob, next_memory)

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        head = self._call(
            "actor", _floats(len(memory), self.mlp.head), _flat(params), self.mlp.actor_input(features)
        )
        return Outputs(head, params["log_std"], self.values(params, features, memory, len(memory)), memory)

    def values(self, params: Params, features: Features, memory: jax.Array, rows: int) -> jax.Array:
        """Takes all rows at once, since no hidden layer is stored."""
        return self._call("critic", _floats(len(memory)), _flat(params), self.mlp.critic_input(features))

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        fixed = _hyperparams(hp, stops_early=False), *self._arrays(batch)

        def grad(params: Params, minibatch: Minibatch) -> tuple[Params, LossStats]:
            flat, unflatten = ravel_pytree(params)
            results = _floats(len(flat)), _floats(len(LossStats._fields))
            gradient, stats = self._call(
                "gradient", results, flat, *fixed, _scalars(minibatch), minibatch.tiles
            )
            return unflatten(gradient), LossStats(*stats)

        return grad

    def run_epochs(
        self,
        params: Params,
        adam: optax.ScaleByAdamState,
        batch: TrainBatch,
        minibatches: Minibatch,
        hp: Hyperparams,
        stops_early: bool,
    ) -> UpdateState:
        """Makes one call for all minibatches, so a small one costs no more than its arithmetic."""
        flat = _flat(params)
        count = jax.ShapeDtypeStruct((), np.int32)
        flat, mu, nu, count, totals = self._call(
            "epochs",
            (*[_floats(len(flat))] * 3, count, _floats(1 + len(epochs.STAT_NAMES))),
            *(flat, _hyperparams(hp, stops_early), *self._arrays(batch)),
            *(_scalars(minibatches), minibatches.tiles, adam.mu, adam.nu, adam.count),
        )
        return UpdateState(flat, optax.ScaleByAdamState(count, mu, nu), totals)

    def _arrays(self, batch: TrainBatch) -> list[Any]:
        """Returns tiled samples as the `TrainBatch` of src/loss.h."""
        features, taken = self.mlp.critic_input(batch.features), (*batch.action, batch.log_prob)
        arrays = features, batch.mask, *taken, batch.advantage, batch.target, batch.active
        return [_ABSENT if x is None else x for x in arrays]


def _flat(params: Params) -> jax.Array:
    return ravel_pytree(params)[0]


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
    return jnp.stack([mean, factor, jnp.ones_like(mean) if active_factor is None else active_factor], -1)
