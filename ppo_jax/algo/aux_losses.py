"""The seam for losses beside PPO's, and the update that adds their gradients."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.epochs import AuxGradFn, UpdateState, optimizer_step
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import for_the_critic_unless
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, gather
from ppo_jax.config.schema import Config
from ppo_jax.policy.policy import Params, Weights
from ppo_jax.utils.collectives import Collectives

RunEpochs = Callable[[Params, optax.OptState, Minibatch, Hyperparams, AuxGradFn | None], UpdateState]


class AuxSchedule(NamedTuple):
    """How much of an auxiliary loss one iteration has."""

    weight: Any  # of the loss in the sum with PPO's
    # Gradient steps on this loss alone, after PPO's. While there are any, PPO trains only the critic.
    pretrain_steps: Any = 0
    trains_actor_alone: bool = False  # so that PPO trains only the critic throughout


class AuxLoss(abc.ABC):
    """A term that the learner adds to PPO's loss.

    Its numbers are traced. `settings` are scalars that may differ between the runs of a sweep, and `data` are
    arrays that those runs share. Both are any pytrees, from `TracedInputs`.

    Attributes:
        name: It is logged as `<name>_loss`, and its weight as `<name>_coef`.
    """

    name: str

    @abc.abstractmethod
    def __call__(self, weights: Weights, batch: TrainBatch, data: Any, key: jax.Array) -> jax.Array:
        """Returns the scalar loss. `batch` is a minibatch, `[sequence length, sequences, ...]`.

        Its `features` are normalized already, with `weights.obs_moments`, and its `obs` are raw.
        """

    def traced_settings(self, config: Config, behavior: str) -> Any:
        """Returns `settings` for a run, as numpy scalars, from its resolved config. It runs on the host."""
        return np.float32(1)

    def schedule(self, settings: Any, iteration: jax.Array) -> AuxSchedule:
        """Returns the loss's weight in an iteration. By default `settings` is that weight."""
        return AuxSchedule(settings)

    def init_weights(self, weights: Weights, data: Any) -> Weights:
        """Returns the weights that a new run starts with, given the random ones."""
        return weights


class AuxTerm(NamedTuple):
    """An auxiliary loss with its inputs for one iteration."""

    loss: AuxLoss
    schedule: AuxSchedule
    data: Any
    key: jax.Array


@dataclass(frozen=True)
class AuxUpdate:
    """One iteration's update on PPO's loss and the auxiliary ones together.

    Attributes:
        optimizer: From `epochs.on_flat_vectors`.
        weights: From before the update. The losses get these, with the parameters of each step.
        batch: The whole rollout, tiled.
    """

    terms: Sequence[AuxTerm]
    optimizer: optax.GradientTransformation
    collectives: Collectives
    weights: Weights
    batch: TrainBatch

    def run(
        self, run_epochs: RunEpochs, opt_state: optax.OptState, minibatches: Minibatch, hp: Hyperparams
    ) -> tuple[UpdateState, dict[str, jax.Array]]:
        """Returns the state after the update, and the losses' statistics.

        While all their weights are 0, the update is the one of a run without them, kernels included.
        """
        is_alone = [(x.schedule.pretrain_steps > 0) | x.schedule.trains_actor_alone for x in self.terms]
        minibatches, hp = for_the_critic_unless(~jnp.array(is_alone).any(), minibatches, hp)
        flat_params, unflatten = ravel_pytree(self.weights.params)

        def epochs_if(condition: jax.Array, aux_grad: AuxGradFn | None, state: UpdateState) -> UpdateState:
            def epochs(_: jax.Array, state: UpdateState) -> UpdateState:
                return run_epochs(unflatten(state.params), state.opt_state, minibatches, hp, aux_grad)

            # One trip or none. In a sweep's vmap, `lax.cond` would run the epochs every time.
            return jax.lax.fori_loop(0, condition.astype(jnp.int32), epochs, state)

        has_weight = jnp.array([term.schedule.weight != 0 for term in self.terms]).any()
        state = epochs_if(has_weight, self._weighted_grad, UpdateState.start(flat_params, opt_state))
        state = epochs_if(~has_weight, None, state)

        first_minibatch, stats = jax.tree.map(lambda x: x[0], minibatches), {}
        for term in self.terms:
            state = self._pretrain(term, state, first_minibatch, hp)
        for term in self.terms:
            loss = self._loss(state.params, term, state, first_minibatch)
            stats[f"{term.loss.name}_loss"] = self.collectives.pmean(loss)
            stats[f"{term.loss.name}_coef"] = term.schedule.weight
        return state, stats

    def _loss(self, params: jax.Array, term: AuxTerm, state: UpdateState, minibatch: Minibatch) -> jax.Array:
        weights = self.weights._replace(params=ravel_pytree(self.weights.params)[1](params))
        key = jax.random.fold_in(term.key, state.gradient_steps())
        return term.loss(weights, gather(self.batch, minibatch.tiles), term.data, key)

    def _grad(self, term: AuxTerm, state: UpdateState, minibatch: Minibatch) -> jax.Array:
        return jax.grad(self._loss)(state.params, term, state, minibatch)

    def _weighted_grad(self, state: UpdateState, minibatch: Minibatch) -> jax.Array:
        first, *rest = (term.schedule.weight * self._grad(term, state, minibatch) for term in self.terms)
        return sum(rest, first)

    def _pretrain(
        self, term: AuxTerm, state: UpdateState, minibatch: Minibatch, hp: Hyperparams
    ) -> UpdateState:
        def step(_: jax.Array, state: UpdateState) -> UpdateState:
            # Even where all devices have the same batch, the mean keeps rounding from parting their weights.
            gradient = self.collectives.pmean(self._grad(term, state, minibatch))
            return optimizer_step(self.optimizer, state, gradient, hp)[0]

        return jax.lax.fori_loop(0, term.schedule.pretrain_steps, step, state)
