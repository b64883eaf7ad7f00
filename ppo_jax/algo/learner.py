"""One behavior's PPO update, from a rollout to new weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import epochs, hyperparams, minibatches
from ppo_jax.algo.advantages import explained_variance, gae
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.epochs import UpdateState
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.imitation import Cloning, Dose
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows
from ppo_jax.algo.rollout import Rollout, Trajectory, TruncationObs
from ppo_jax.algo.state import AgentState, LearnerState
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy import normalizer
from ppo_jax.policy.policy import Weights
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives


@dataclass(frozen=True)
class Learner:
    backend: Backend
    ppo: PPOConfig  # resolved; its scalars are not read here, since `Hyperparams` brings them traced
    unroll: int = 1
    collectives: Collectives = SINGLE_DEVICE
    cloning: Cloning | None = None
    frozen: bool = False

    @property
    def stat_names(self) -> tuple[str, ...]:
        names = ("learning_rate", *LossStats._fields, "explained_variance", "grad_norm")
        return (*names, "cloning_loss", "cloning_coef") if self.cloning else names

    def init(self, weights: Weights) -> LearnerState:
        return LearnerState(weights, epochs.ADAM.init(ravel_pytree(weights.params)[0]), jnp.ones(()))

    def learn(
        self,
        key: jax.Array,
        state: LearnerState,
        rollout: Rollout,
        agents: AgentState,
        returns: jax.Array,
        hp: Hyperparams,
        dose: Dose | None = None,
    ) -> tuple[LearnerState, dict[str, jax.Array]]:
        """Returns the new state and the statistics in `stat_names`.

        Args:
            agents: As the rollout left them.
            returns: `[steps, agents]`, the discounted return up to each step.
        """
        # The statistics move first, so that the new parameters are fitted to the normalizer that they
        # will act and ship with. The stored log probabilities are still those that drew the actions.
        state = state._replace(weights=self._observe(state.weights, rollout.steps, returns))
        batch = self._samples(state.weights, rollout, agents, hp)
        state, stats = self._descend(key, state, batch, hp, dose)
        if self.ppo.learning_rate_schedule == "adaptive":
            state = state._replace(
                rate_factor=hyperparams.adapt(state.rate_factor, stats["approx_kl"], hp.target_kl)
            )
        explained = explained_variance(
            batch.target - batch.advantage, batch.target, batch.active, self.collectives
        )
        return state, stats | {"learning_rate": hp.learning_rate, "explained_variance": explained}

    def _observe(self, weights: Weights, steps: Trajectory, returns: jax.Array) -> Weights:
        active = None if steps.observation.active is None else steps.observation.active.ravel()
        obs_moments = {
            name: normalizer.update(
                moments, as_rows(steps.observation.obs[name]).astype(jnp.float32), active, self.collectives
            )
            for name, moments in weights.obs_moments.items()
        }
        if self.ppo.normalize_reward:
            weights = weights._replace(
                return_moments=normalizer.update(
                    weights.return_moments, returns.ravel(), active, self.collectives
                )
            )
        return weights._replace(obs_moments=obs_moments)

    def _samples(self, weights: Weights, rollout: Rollout, agents: AgentState, hp: Hyperparams) -> TrainBatch:
        """Runs the critic, once and in bulk, and estimates advantages."""
        steps, shape = rollout.steps, rollout.steps.reward.shape
        assert self.ppo.minibatches is not None
        rows = steps.reward.size // self.ppo.minibatches

        def critic(places: TruncationObs) -> tuple[jax.Array, minibatches.Features]:
            flat = jax.tree.map(as_rows, places)
            features = self.backend.policy.featurize(weights.obs_moments, flat.obs)
            return self.backend.values(weights.params, features, flat.memory, rows).reshape(
                -1, shape[1]
            ), features

        value, features = critic(TruncationObs(steps.observation.obs, steps.memory))
        last_value, _ = critic(
            jax.tree.map(lambda x: x[None], TruncationObs(agents.observation.obs, agents.memory))
        )
        final_value, _ = critic(rollout.finals)
        next_value = jnp.where(
            steps.truncated,
            jnp.repeat(final_value, shape[0] // len(final_value), axis=0),
            jnp.concatenate([value[1:], last_value]),
        )
        reward = steps.reward / normalizer.reward_scale(weights.return_moments)
        endings, scan = (steps.terminated, steps.truncated), self.backend.scan_steps
        advantage = gae(reward, value, next_value, *endings, hp.gamma, hp.gae_lambda, self.unroll, scan)
        ended = steps.terminated | steps.truncated
        return TrainBatch(
            features=jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), features),
            mask=steps.observation.mask,
            memory=steps.memory,
            ended=ended if steps.observation.active is None else ended | ~steps.observation.active,
            action=steps.action,
            log_prob=steps.log_prob,
            advantage=advantage,
            target=advantage + value,
            active=steps.observation.active,
        )

    def _descend(
        self, key: jax.Array, state: LearnerState, batch: TrainBatch, hp: Hyperparams, dose: Dose | None
    ) -> tuple[LearnerState, dict[str, jax.Array]]:
        """Takes an Adam step on each minibatch of each epoch."""
        ppo, length = self.ppo, self.backend.policy.sequence_length
        assert ppo.shuffle_block is not None
        key, cloning_key = jax.random.split(key)
        tiled = minibatches.tile(batch, length, ppo.shuffle_block)
        dealt = minibatches.shuffle(key, tiled, len(batch.advantage) // length, ppo, self.collectives)
        flat_params, unflatten = ravel_pytree(state.weights.params)
        stops_early = ppo.target_kl is not None and ppo.learning_rate_schedule != "adaptive"
        if dose:
            acts = dose.updates == 0
            dealt = dealt._replace(advantage_factor=acts * dealt.advantage_factor)
            hp = hp._replace(entropy_coef=acts * hp.entropy_coef)

        def cloning_loss(now: UpdateState, params: jax.Array) -> jax.Array:
            assert self.cloning and dose
            weights = state.weights._replace(params=unflatten(params))
            return self.cloning.loss(weights, dose.demos, jax.random.fold_in(cloning_key, now.adam.count))

        def cloning_grad(now: UpdateState) -> jax.Array:
            return jax.grad(cloning_loss, 1)(now, now.params)

        def cloning_step(_: jax.Array, now: UpdateState) -> UpdateState:
            # All devices draw the same batch. The mean keeps their rounding from parting their weights.
            return epochs.adam_step(now, self.collectives.pmean(cloning_grad(now)), hp)[0]

        def whole_grad(now: UpdateState, minibatch: Minibatch) -> tuple[jax.Array, LossStats]:
            grads, stats = grad_fn(unflatten(now.params), minibatch)
            gradient = ravel_pytree(grads)[0]
            if dose:
                gradient += dose.coef * cloning_grad(now)
            return self.collectives.pmean((gradient, stats))

        if dose or self.collectives.count > 1:  # something joins each gradient before its step
            grad_fn = self.backend.grad_fn(tiled, hp)
            end = epochs.run_epochs(
                UpdateState.start(flat_params, state.adam), dealt, whole_grad, hp, stops_early
            )
        else:
            end = self.backend.run_epochs(state.weights.params, state.adam, tiled, dealt, hp, stops_early)
        stats = end.mean_stats()
        if dose:
            end = jax.lax.fori_loop(0, dose.updates, cloning_step, end)
            stats |= {"cloning_loss": cloning_loss(end, end.params), "cloning_coef": dose.coef}
        return state._replace(
            weights=state.weights._replace(params=unflatten(end.params)), adam=end.adam
        ), stats
