"""This module holds one behavior's PPO update, from a rollout to new weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import epochs, hyperparams, minibatches
from ppo_jax.algo.advantages import explained_variance, gae
from ppo_jax.algo.aux_losses import AuxGradFn, AuxLoss, AuxTerm, AuxUpdate
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams, UpdateInputs
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows
from ppo_jax.algo.state import AgentState, LearnerState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy import normalizer
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

Stats = dict[str, jax.Array]


@dataclass(frozen=True)
class Learner:
    """A Learner trains one behavior's policy. Its methods are pure.

    Attributes:
        config: The resolved `ppo` section, for its sizes and switches. Its scalars come traced instead, as
            `Hyperparams`.
        optimizer: Any optax optimizer with a learning rate of 1, such as `optax.adamw(1.0)`. It gets the
            clipped gradient, and its updates are multiplied by the scheduled learning rate.
        has_own_rate: Whether the optimizer brings its own learning rate instead.
        rate_schedule: Gives each iteration's learning rate from the gradient steps so far, in place of
            `config`.
        frozen: Whether the behavior only acts, and never learns.
    """

    policy: Policy
    backend: Backend
    config: PPOConfig
    optimizer: optax.GradientTransformation = epochs.ADAM
    has_own_rate: bool = False
    rate_schedule: optax.Schedule | None = None
    aux_losses: Sequence[AuxLoss] = ()
    frozen: bool = False
    unroll: int = 1
    collectives: Collectives = SINGLE_DEVICE

    @property
    def stat_names(self) -> tuple[str, ...]:
        """The keys of the statistics that `update` returns."""
        of_aux_losses = (f"{loss.name}_{stat}" for loss in self.aux_losses for stat in ("loss", "coef"))
        return ("learning_rate", *LossStats._fields, "explained_variance", "grad_norm", *of_aux_losses)

    def init(self, key: jax.Array, aux_data: Mapping[str, Any]) -> LearnerState:
        weights = self.policy.init(key)
        for loss in self.aux_losses:
            weights = loss.init_weights(weights, aux_data.get(loss.name))
        optimizer = epochs.on_flat_vectors(self.optimizer, weights.params)
        return LearnerState(weights, optimizer.init(ravel_pytree(weights.params)[0]), jnp.ones(()))

    def update(
        self,
        key: jax.Array,
        state: LearnerState,
        rollout: Rollout,
        agents: AgentState,
        running_returns: jax.Array,
        inputs: UpdateInputs,
    ) -> tuple[LearnerState, Stats]:
        """Learns from a rollout, unless the behavior is frozen or has spent its budget.

        Args:
            agents: As the rollout left them.
            running_returns: `[steps, agents]`, the discounted return up to each step, unless the rollout
                has its own.
        """

        def learn() -> tuple[LearnerState, Stats]:
            hp = self._hyperparams(state, inputs)
            returns = running_returns if rollout.running_returns is None else rollout.running_returns
            # The normalizers move first, so that the new parameters are fitted to the statistics that they
            # will act and ship with. The stored log probabilities are still those that drew the actions.
            weights = self.update_normalizers(state.weights, rollout.trajectory, returns)
            batch = self.compute_advantages(weights, rollout, agents, hp)
            learned, stats = self.optimize(
                key, state._replace(weights=weights), batch, hp, inputs, rollout.trajectory.observation.obs
            )
            if self.config.learning_rate_schedule == "adaptive":
                rate_factor = hyperparams.adapt(state.rate_factor, stats["approx_kl"], hp.target_kl)
                learned = learned._replace(rate_factor=rate_factor)
            value = batch.target - batch.advantage
            explained = explained_variance(value, batch.target, batch.active, self.collectives)
            rate = jnp.float32(jnp.nan) if self.has_own_rate else hp.learning_rate
            return learned, stats | {"learning_rate": rate, "explained_variance": explained}

        def skip() -> tuple[LearnerState, Stats]:
            stats = dict.fromkeys(self.stat_names, jnp.float32(jnp.nan))
            return state, stats | dict.fromkeys(("learning_rate", "grad_norm"), jnp.zeros(()))

        if self.frozen:
            return skip()
        iteration_budget = inputs.settings.iteration_budget
        return (
            learn()
            if iteration_budget is None
            else jax.lax.cond(inputs.iteration < iteration_budget, learn, skip)
        )

    def _hyperparams(self, state: LearnerState, inputs: UpdateInputs) -> Hyperparams:
        hp = hyperparams.scheduled(
            inputs.settings.hyperparams, self.config, inputs.progress, state.rate_factor
        )
        if self.has_own_rate:
            return hp._replace(learning_rate=jnp.float32(1))
        opt_state: Any = state.opt_state
        return hp._replace(learning_rate=self.rate_schedule(opt_state.count)) if self.rate_schedule else hp

    def update_normalizers(
        self, weights: Weights, trajectory: Trajectory, running_returns: jax.Array
    ) -> Weights:
        """Adds a rollout to the running moments of the observations and of the discounted return."""
        obs, _, active = trajectory.observation
        active = None if active is None else active.ravel()
        obs_moments = {
            name: normalizer.update(moments, as_rows(obs[name]).astype(jnp.float32), active, self.collectives)
            for name, moments in weights.obs_moments.items()
        }
        return_moments = weights.return_moments
        if self.config.normalize_reward:
            return_moments = normalizer.update(
                return_moments, running_returns.ravel(), active, self.collectives
            )
        return weights._replace(obs_moments=obs_moments, return_moments=return_moments)

    def compute_advantages(
        self, weights: Weights, rollout: Rollout, agents: AgentState, hp: Hyperparams
    ) -> TrainBatch:
        """Runs the critic over the whole rollout at once, and estimates advantages with GAE."""
        trajectory, (steps, num_agents) = rollout.trajectory, rollout.trajectory.reward.shape
        obs, mask, active = trajectory.observation
        assert self.config.minibatches is not None
        minibatch_rows = steps * num_agents // self.config.minibatches

        def critic(
            obs: dict[str, jax.Array], memory: jax.Array, wanted: jax.Array | None = None
        ) -> tuple[jax.Array, Features]:
            features = self.policy.features(weights.obs_moments, jax.tree.map(as_rows, obs), as_rows(memory))
            values = self.backend.values(weights.params, features, as_rows(memory), minibatch_rows, wanted)
            return values.reshape(-1, num_agents), features

        value, features = critic(obs, trajectory.memory)
        last_value, _ = critic(*jax.tree.map(lambda x: x[None], (agents.observation.obs, agents.memory)))
        by_span = trajectory.truncated.reshape(len(rollout.truncation_obs.memory), -1, num_agents)
        truncation_value, _ = critic(*rollout.truncation_obs, wanted=by_span.any(1).ravel())
        next_value = jnp.where(
            trajectory.truncated,
            jnp.repeat(truncation_value, steps // len(truncation_value), axis=0),
            jnp.concatenate([value[1:], last_value]),
        )
        advantage = gae(
            trajectory.reward / normalizer.reward_scale(weights.return_moments),
            value,
            next_value,
            trajectory.terminated,
            trajectory.truncated,
            hp.gamma,
            hp.gae_lambda,
            self.unroll,
            self.backend.scan_steps,
        )
        return TrainBatch(
            features=jax.tree.map(lambda x: x.reshape(steps, num_agents, *x.shape[1:]), features),
            mask=mask,
            memory=trajectory.memory,
            ended=trajectory.ended if active is None else trajectory.ended | ~active,
            action=trajectory.action,
            log_prob=trajectory.log_prob,
            advantage=advantage,
            target=advantage + value,
            active=active,
        )

    def optimize(
        self,
        key: jax.Array,
        state: LearnerState,
        batch: TrainBatch,
        hp: Hyperparams,
        inputs: UpdateInputs,
        obs: Any = None,
    ) -> tuple[LearnerState, Stats]:
        """Shuffles the batch, and takes an optimizer step on each minibatch of each epoch.

        Args:
            obs: The batch's raw observations, for any auxiliary loss that reads them.
        """
        config, weights, length = self.config, state.weights, self.policy.sequence_length
        assert config.shuffle_block is not None
        shuffle_key, *aux_keys = jax.random.split(key, 1 + max(len(self.aux_losses), 1))
        tiled = minibatches.tile(batch, length, config.shuffle_block)
        shuffled = minibatches.shuffle(
            shuffle_key, tiled, len(batch.advantage) // length, config, self.collectives
        )
        flat_params, unflatten = ravel_pytree(weights.params)

        if not self.aux_losses:
            final = self._fused_or_generic_epochs(tiled, weights.params, state.opt_state, shuffled, hp)
            aux_stats = Stats()
        else:
            terms = [
                AuxTerm(
                    loss,
                    loss.schedule(inputs.settings.aux.get(loss.name), inputs.iteration),
                    minibatches.tile(obs, length, config.shuffle_block)
                    if loss.reads_obs
                    else inputs.aux_data.get(loss.name),
                    aux_key,
                )
                for loss, aux_key in zip(self.aux_losses, aux_keys, strict=True)
            ]
            optimizer = epochs.on_flat_vectors(self.optimizer, weights.params)

            def run_epochs(
                start: UpdateState, shuffled: Minibatch, hp: Hyperparams, aux_grad: AuxGradFn | None
            ) -> UpdateState:
                params = unflatten(start.params)
                return self._fused_or_generic_epochs(tiled, params, start.opt_state, shuffled, hp, aux_grad)

            final, aux_stats = AuxUpdate(terms, optimizer, self.collectives, weights, tiled).run(
                run_epochs, UpdateState.start(flat_params, state.opt_state), shuffled, hp
            )
        weights = weights._replace(params=unflatten(final.params))
        return state._replace(weights=weights, opt_state=final.opt_state), final.mean_stats() | aux_stats

    def _fused_or_generic_epochs(
        self,
        tiled: TrainBatch,
        params: Params,
        opt_state: Any,
        shuffled: Minibatch,
        hp: Hyperparams,
        aux_grad: AuxGradFn | None = None,
    ) -> UpdateState:
        stops_early = self.config.target_kl is not None and self.config.learning_rate_schedule != "adaptive"
        if aux_grad is None and self.optimizer is epochs.ADAM and self.collectives.count == 1:
            # Nothing comes between a gradient and Adam, so a backend may fuse the two.
            return self.backend.run_epochs(params, opt_state, tiled, shuffled, hp, stops_early)
        flat_params, unflatten = ravel_pytree(params)
        ppo_grad = self.backend.grad_fn(tiled, hp)

        def grad_fn(state: UpdateState, minibatch: Minibatch) -> tuple[jax.Array, LossStats]:
            grads, stats = ppo_grad(unflatten(state.params), minibatch)
            gradient = ravel_pytree(grads)[0]
            if aux_grad:
                gradient += aux_grad(state, minibatch)
            return self.collectives.pmean((gradient, stats))

        optimizer = epochs.on_flat_vectors(self.optimizer, params)
        start = UpdateState.start(flat_params, opt_state)
        return epochs.run_epochs(optimizer, start, shuffled, grad_fn, hp, stops_early)
