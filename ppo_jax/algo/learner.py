"""One behavior's part of an iteration: annotate its rollout, and update its weights from it."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import centering, epochs, hyperparams, minibatches, turns
from ppo_jax.algo.advantages import explained_variance, gae, td_errors
from ppo_jax.algo.aux_losses import AuxLoss, AuxTerm, AuxUpdate
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.epochs import AuxGradFn, UpdateState
from ppo_jax.algo.groups.critic import GroupCritic
from ppo_jax.algo.hyperparams import Hyperparams, UpdateInputs
from ppo_jax.algo.losses import LossStats, for_the_critic_unless
from ppo_jax.algo.metrics import any_non_finite
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows
from ppo_jax.algo.muon import MUON
from ppo_jax.algo.state import AgentState, AnnotatorState, LearnerState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.algo.warm_up import Growth, Pace
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy import normalizer
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.policy.preprocessing import Features
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

Stats = dict[str, jax.Array]


class Annotator(abc.ABC):
    """Adds to a batch after GAE, once for all its epochs. Arrays lead with `[steps, agents]`.

    It may put arrays into `extras` for an `AuxLoss`, or replace `advantage` and `target`. The value clip and
    the explained variance take the difference of those two for the critic's value in the rollout.
    """

    name: str

    def init(self, agents: int) -> AnnotatorState:
        return AnnotatorState()

    @abc.abstractmethod
    def __call__(
        self,
        state: AnnotatorState,
        batch: TrainBatch,
        weights: Weights,
        rollout: Rollout,
        agents: AgentState,
        inputs: UpdateInputs,
    ) -> tuple[AnnotatorState, TrainBatch]: ...


@dataclass(frozen=True)
class Learner:
    """Trains one behavior's policy. Its methods are pure.

    Attributes:
        config: The resolved `ppo` section, for its sizes and switches. Its scalars come traced instead, as
            `Hyperparams`.
        optimizer: Any optax optimizer with a learning rate of 1, such as `optax.adamw(1.0)`. It gets the
            clipped gradient, and its updates are multiplied by the scheduled learning rate.
        has_own_rate: Whether the optimizer brings its own learning rate instead.
        rate_schedule: Gives each iteration's learning rate from the gradient steps so far, in place of
            `config`.
        frozen: Whether the behavior only acts, and never learns.
        group_critic: Corrects the advantages by what the agent's group sees, does and earns.
        may_sit_out: Whether snapshots may play all its agents for a whole rollout.
        packed_players: The players of one turn-based env, if their decisions are to share a column.
        has_growth: Whether its run started from trained weights.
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
    annotators: Sequence[Annotator] = ()
    group_critic: GroupCritic | None = None
    may_sit_out: bool = False
    packed_players: int = 1
    has_growth: bool = False

    @property
    def stat_names(self) -> tuple[str, ...]:
        """The keys of the statistics that `train` returns."""
        of_aux_losses = (f"{loss.name}_{stat}" for loss in self.aux_losses for stat in ("loss", "coef"))
        names = ("learning_rate", *LossStats._fields, "explained_variance", "grad_norm", *of_aux_losses)
        return (*names, "group_critic_loss") if self.group_critic else names

    def init(self, key: jax.Array, aux_data: Mapping[str, Any], agents: int) -> LearnerState:
        weights = self.policy.init(key)
        for loss in self.aux_losses:
            weights = loss.init_weights(weights, aux_data.get(loss.name))
        optimizer = epochs.on_flat_vectors(self.optimizer, weights.params)
        of_group = self.group_critic.init(jax.random.fold_in(key, 1)) if self.group_critic else None
        growth = Growth.none(self.policy, weights) if self.has_growth else None
        annotators = {annotator.name: annotator.init(agents) for annotator in self.annotators}
        opt_state = optimizer.init(ravel_pytree(weights.params)[0])
        return LearnerState(weights, opt_state, jnp.ones(()), of_group, growth, annotators)

    def train(
        self, key: jax.Array, state: LearnerState, rollout: Rollout, agents: AgentState, inputs: UpdateInputs
    ) -> tuple[LearnerState, Stats]:
        """Annotates a rollout, and updates the weights from it. `agents` are as it left them."""
        state, batch = self.annotate(state, rollout, agents, inputs)
        if not (self.group_critic and state.group_critic):
            return self.update(key, state, batch, inputs)
        weights = state.weights
        hp = hyperparams.scheduled(inputs.settings.hyperparams, self.config, inputs.progress, jnp.ones(()))
        critic, batch, lesson = self.group_critic.annotate(
            state.group_critic, batch, weights, rollout, agents, hp
        )
        state, stats = self.update(key, state, batch, inputs)
        own_value = self._critic(state.weights.params, batch.features, batch.memory)
        critic, loss = self.group_critic.update(
            jax.random.fold_in(key, 1), critic, lesson, weights, own_value, hp
        )
        # By this, an update that has spoiled the group critic is undone too.
        stats["grad_norm"] = jnp.where(any_non_finite(critic.params), jnp.nan, stats["grad_norm"])
        return state._replace(group_critic=critic), stats | {"group_critic_loss": loss}

    def annotate(
        self, state: LearnerState, rollout: Rollout, agents: AgentState, inputs: UpdateInputs
    ) -> tuple[LearnerState, TrainBatch]:
        """Returns the state with updated normalizers, and the rollout with all that the losses need.

        Args:
            agents: As the rollout left them.
        """
        trajectory, hp = rollout.trajectory, inputs.settings.hyperparams
        obs, mask, *_ = trajectory.observation
        # The normalizers move first, so that the new parameters are fitted to the statistics that they
        # will act and ship with. The stored log probabilities are still those that drew the actions.
        weights, growth = self._update_normalizers(state.weights, state.growth, rollout, self._pace(inputs))
        features, value, next_value = self._values(weights, rollout, agents)
        reward = trajectory.reward / normalizer.reward_scale(weights.return_moments)
        if self.config.center_critic and not self.policy.config.module:
            offset = self._value_offset(trajectory, reward, value, next_value, inputs)
            weights = weights._replace(params=centering.with_offset(weights.params, offset))
            value, next_value = value + offset, next_value + offset
        advantage = gae(
            reward,
            value,
            next_value,
            trajectory.terminated,
            trajectory.truncated,
            hp.gamma,
            hp.gae_lambda,
            self.unroll,
            self.backend.scan_steps,
            trajectory.faulted,
            self.config.time_horizon,
        )
        batch = TrainBatch(
            features=features,
            mask=mask,
            memory=trajectory.memory,
            ended=trajectory.ended | ~trajectory.active,
            action=trajectory.action,
            log_prob=trajectory.log_prob,
            advantage=advantage,
            target=advantage + value,
            active=trajectory.active,
            obs=obs,
        )
        kept = dict(state.annotators)
        for annotator in self.annotators:
            kept[annotator.name], batch = annotator(
                kept[annotator.name], batch, weights, rollout, agents, inputs
            )
        return state._replace(weights=weights, growth=growth, annotators=kept), batch

    def update(
        self, key: jax.Array, state: LearnerState, batch: TrainBatch, inputs: UpdateInputs
    ) -> tuple[LearnerState, Stats]:
        """Shuffles the batch, and takes an optimizer step on each minibatch of each epoch."""
        config, weights, length = self.config, state.weights, self.policy.sequence_length
        assert config.shuffle_block is not None
        hp = self._hyperparams(state, inputs)
        batch = turns.packed(batch, self.packed_players) if self.packed_players > 1 else batch
        shuffle_key, *aux_keys = jax.random.split(key, 1 + max(len(self.aux_losses), 1))
        tiled = minibatches.tile(batch, length, config.shuffle_block)
        shuffled = minibatches.shuffle(
            shuffle_key, tiled, len(batch.advantage) // length, config, self.collectives
        )

        pace = self._pace(inputs)
        if config.warmup_iterations:
            shuffled, hp = for_the_critic_unless(pace.trains_actor, shuffled, hp)
            hp = hp._replace(learning_rate=hp.learning_rate * pace.rate)

        run_epochs = functools.partial(self._run_epochs, tiled)
        if self.aux_losses:
            aux_update = self._aux_update(weights, tiled, inputs, aux_keys)
            final, aux_stats = aux_update.run(run_epochs, state.opt_state, shuffled, hp)
        else:
            final, aux_stats = run_epochs(weights.params, state.opt_state, shuffled, hp), {}

        stats = final.mean_stats() | aux_stats
        stats["learning_rate"] = jnp.float32(jnp.nan) if self.has_own_rate else hp.learning_rate
        stats["explained_variance"] = explained_variance(
            batch.target - batch.advantage, batch.target, batch.active, self.collectives
        )
        rate_factor = hyperparams.next_rate_factor(
            config.learning_rate_schedule,
            state.rate_factor,
            stats["approx_kl"],
            hp.target_kl,
            inputs.progress,
        )
        if config.warmup_iterations:  # whose small steps are no reason for larger ones
            is_over = inputs.iteration >= config.warmup_iterations
            rate_factor = jnp.where(is_over, rate_factor, jnp.minimum(rate_factor, state.rate_factor))
        params = ravel_pytree(weights.params)[1](final.params)
        if config.std_half_life:
            largest_fall = math.log(2) * len(batch.advantage) / config.std_half_life
            params["log_std"] = jnp.maximum(params["log_std"], weights.params["log_std"] - largest_fall)
        if state.growth:
            growth, params = state.growth.lifted(params, pace.trains_actor & (hp.learning_rate > 0))
            state = state._replace(growth=growth)
        weights = weights._replace(params=params)
        return state._replace(weights=weights, opt_state=final.opt_state, rate_factor=rate_factor), stats

    def _run_epochs(
        self,
        tiled: TrainBatch,
        params: Params,
        opt_state: optax.OptState,
        shuffled: Minibatch,
        hp: Hyperparams,
        aux_grad: AuxGradFn | None = None,
    ) -> UpdateState:
        stops_early = self.config.target_kl is not None and not self.config.rate_follows_kl
        if aux_grad is None and self.collectives.count == 1:
            # Nothing comes between a gradient and the optimizer, so a backend may fuse the two.
            if self.optimizer is epochs.ADAM:
                assert isinstance(opt_state, optax.ScaleByAdamState)
                return self.backend.run_epochs(params, opt_state, tiled, shuffled, hp, stops_early)
            if self.optimizer is MUON:
                assert isinstance(opt_state, epochs.CountedState)
                assert isinstance(opt_state.inner, optax.ScaleByAdamState)
                final = self.backend.run_epochs(
                    params, opt_state.inner, tiled, shuffled, hp, stops_early, with_muon=True
                )
                return final._replace(opt_state=epochs.CountedState(final.opt_state.count, final.opt_state))
        grad_fn = self.backend.grad_fn(tiled, hp)
        optimizer = epochs.on_flat_vectors(self.optimizer, params)
        return epochs.run_epochs(
            grad_fn, params, opt_state, shuffled, hp, stops_early, optimizer, aux_grad, self.collectives
        )

    def _update_normalizers(
        self, weights: Weights, growth: Growth | None, rollout: Rollout, pace: Pace
    ) -> tuple[Weights, Growth | None]:
        """Adds a rollout to the running moments of the observations and of the discounted return."""
        obs, active = rollout.trajectory.observation.obs, rollout.trajectory.active.ravel()

        def update(moments: dict[str, Moments]) -> dict[str, Moments]:
            return self.policy.featurize.update_moments(
                moments, jax.tree.map(as_rows, obs), active, self.collectives
            )

        if growth:
            growth, obs_moments = growth.updated(weights.obs_moments, update, pace)
        else:
            obs_moments = update(weights.obs_moments)
        return_moments = weights.return_moments
        if self.config.normalize_reward:
            assert rollout.running_returns is not None
            return_moments = normalizer.merge(
                return_moments, rollout.running_returns.ravel(), active, self.collectives
            )
        obs_moments = self.policy.keep_symmetry(obs_moments)
        return weights._replace(obs_moments=obs_moments, return_moments=return_moments), growth

    def _values(
        self, weights: Weights, rollout: Rollout, agents: AgentState
    ) -> tuple[Features, jax.Array, jax.Array]:
        """Runs the critic over the whole rollout at once. Returns its features, and `gae`'s two values."""
        trajectory, (steps, num_agents) = rollout.trajectory, rollout.trajectory.reward.shape

        def critic(
            obs: dict[str, jax.Array], memory: jax.Array, wanted: jax.Array | None = None
        ) -> tuple[jax.Array, Features]:
            features = self.policy.features(weights.obs_moments, jax.tree.map(as_rows, obs), as_rows(memory))
            features = jax.tree.map(lambda x: x.reshape(len(memory), num_agents, *x.shape[1:]), features)
            return self._critic(weights.params, features, memory, wanted), features

        if rollout.played:  # players who take turns leave most rows empty
            assert trajectory.faulted is not None
            is_filled = trajectory.active | trajectory.faulted
            value, features = critic(trajectory.observation.obs, trajectory.memory, is_filled.ravel())
            value = jnp.where(is_filled, value, 0.0)
        else:
            value, features = critic(trajectory.observation.obs, trajectory.memory)
        last_value, _ = critic(*jax.tree.map(lambda x: x[None], (agents.observation.obs, agents.memory)))
        by_span = trajectory.truncated.reshape(len(rollout.truncation_obs.memory), -1, num_agents)
        truncation_value, _ = critic(*rollout.truncation_obs, wanted=by_span.any(1).ravel())
        next_value = jnp.where(
            trajectory.truncated,
            jnp.repeat(truncation_value, steps // len(truncation_value), axis=0),
            jnp.concatenate([value[1:], last_value]),
        )
        return features, value, next_value

    def _critic(
        self, params: Params, features: Features, memory: jax.Array, wanted: jax.Array | None = None
    ) -> jax.Array:
        """Returns the values `[steps, agents]` of features and memory that lead with those axes."""
        assert self.config.minibatches and self.config.rollout_steps
        columns = memory.shape[1]
        minibatch_rows = self.config.rollout_steps * columns // self.config.minibatches
        features, memory = jax.tree.map(as_rows, (features, memory))
        return self.backend.values(params, features, memory, minibatch_rows, wanted).reshape(-1, columns)

    def _value_offset(
        self,
        trajectory: Trajectory,
        reward: jax.Array,
        value: jax.Array,
        next_value: jax.Array,
        inputs: UpdateInputs,
    ) -> jax.Array:
        gamma = inputs.settings.hyperparams.gamma

        def offset() -> jax.Array:
            errors = td_errors(reward, value, next_value, trajectory.terminated, gamma)
            return centering.value_offset(trajectory, errors, gamma, self.collectives)

        return devices.rarely(inputs.iteration < centering.ITERATIONS, offset, jnp.zeros(()))

    def _pace(self, inputs: UpdateInputs) -> Pace:
        return Pace.of(self.config.warmup_iterations or 0, self.policy, inputs.iteration)

    def _hyperparams(self, state: LearnerState, inputs: UpdateInputs) -> Hyperparams:
        hp = hyperparams.scheduled(
            inputs.settings.hyperparams, self.config, inputs.progress, state.rate_factor
        )
        if self.has_own_rate:
            return hp._replace(learning_rate=jnp.float32(1))
        if self.rate_schedule:
            assert isinstance(state.opt_state, optax.ScaleByAdamState | epochs.CountedState)
            return hp._replace(learning_rate=self.rate_schedule(state.opt_state.count))
        return hp

    def _aux_update(
        self, weights: Weights, tiled: TrainBatch, inputs: UpdateInputs, keys: Sequence[jax.Array]
    ) -> AuxUpdate:
        terms = []
        for loss, key in zip(self.aux_losses, keys, strict=True):
            schedule = loss.schedule(inputs.settings.aux.get(loss.name), inputs.iteration)
            terms.append(AuxTerm(loss, schedule, inputs.aux_data.get(loss.name), key))
        optimizer = epochs.on_flat_vectors(self.optimizer, weights.params)
        return AuxUpdate(terms, optimizer, self.collectives, weights, tiled)
