"""Distillation: a teacher annotates the student's own rollout, and a loss draws the student to it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import hyperparams
from ppo_jax.algo.aux_losses import AuxLoss, AuxSchedule
from ppo_jax.algo.hyperparams import UpdateInputs
from ppo_jax.algo.learner import Annotator
from ppo_jax.algo.minibatches import TrainBatch, as_rows
from ppo_jax.algo.state import AgentState, AnnotatorState
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.config.schema import Config
from ppo_jax.policy.distributions import Distribution
from ppo_jax.policy.policy import Policy, Weights

Leaves = Mapping[str, jax.Array]

_PIECES = 8  # in which a teacher without memory takes a rollout, to bound the size of its hidden layers


@dataclass(frozen=True)
class Teacher(Annotator):
    """Notes the teacher's distribution at each step. Its weights and its memory are in the run's state.

    Attributes:
        weights: Those that a new run starts with.
        view: Gives the teacher's observation from the env's.
        ratio, shift: `[continuous size]`, from the units of its actions to the student's.
    """

    name = "teacher"

    policy: Policy
    weights: Weights
    view: Callable[[Leaves], Leaves]
    ratio: np.ndarray
    shift: np.ndarray

    def init(self, agents: int) -> AnnotatorState:
        return AnnotatorState(self.weights, self.policy.initial_memory(agents))

    def __call__(
        self,
        state: AnnotatorState,
        batch: TrainBatch,
        weights: Weights,
        rollout: Rollout,
        agents: AgentState,
        inputs: UpdateInputs,
    ) -> tuple[AnnotatorState, TrainBatch]:
        policy, (steps, columns) = self.policy, batch.active.shape

        def advise(obs: Leaves, memory: jax.Array) -> tuple[Leaves, jax.Array]:
            obs = policy.featurize.blank_obs(len(memory), self.view(obs))  # its critic's leaves are not read
            inference = policy.infer(state.shared, obs, None, memory)
            head, mean = inference.distribution.head, inference.distribution.mean
            log_std = jnp.broadcast_to(inference.distribution.log_std + np.log(self.ratio), mean.shape)
            head = jnp.concatenate(
                [head[:, : sum(policy.actions.branches)], mean * self.ratio + self.shift], 1
            )
            return {"teacher_head": head, "teacher_log_std": log_std}, inference.memory

        def step(memory: jax.Array, row: tuple[Leaves, jax.Array, jax.Array]) -> tuple[jax.Array, Leaves]:
            obs, active, ends = row
            advice, after = advise(obs, memory)
            return jnp.where(ends[:, None], 0.0, jnp.where(active[:, None], after, memory)), advice

        if policy.memory_size:
            rows = batch.obs, batch.active, rollout.trajectory.ended
            memory, advice = jax.lax.scan(step, state.by_agent, rows)
            state = state._replace(by_agent=memory)
        else:
            pieces = math.gcd(steps, _PIECES)
            size = steps * columns // pieces
            cut = {name: x.reshape(pieces, size, *x.shape[2:]) for name, x in batch.obs.items()}
            advice = jax.lax.map(lambda obs: advise(obs, policy.initial_memory(size))[0], cut)
            advice = {name: x.reshape(steps, columns, x.shape[2]) for name, x in advice.items()}
        return state, batch._replace(extras={**batch.extras, **advice})


class DistillSchedule(NamedTuple):
    """The traced numbers of one behavior's `distill` section."""

    coef: np.float32
    decay_iterations: np.float32


@dataclass(frozen=True)
class DistillLoss(AuxLoss):
    """The KL divergence from the teacher's distribution to the student's, under the env's action mask.

    Attributes:
        decay: The setting `distill.schedule`.
        only: Whether it replaces PPO's loss for the actor. Its weight then stays as it is.
    """

    name = "distill"

    policy: Policy
    decay: str
    only: bool

    def __call__(self, weights: Weights, batch: TrainBatch, data: None, key: jax.Array) -> jax.Array:
        policy, rows = self.policy, jax.tree.map(as_rows, batch)
        outputs = policy.forward(weights.params, rows.features, batch.memory[0], batch.ended)
        advice = rows.extras["teacher_head"], rows.extras["teacher_log_std"]
        teacher = Distribution(policy.actions.branches, *advice, rows.mask)
        divergence = teacher.kl_divergence(policy.distribution(outputs, rows.mask))
        return jnp.where(rows.active, divergence, 0.0).sum() / jnp.maximum(rows.active.sum(), 1)

    def traced_settings(self, config: Config, behavior: str) -> DistillSchedule:
        assert config.env.num_envs and config.ppo.rollout_steps
        settings = config.distill_for(behavior)
        steps = settings.decay_steps or config.behavior(behavior).total_steps or config.total_steps
        iterations = steps / (config.env.num_envs * config.ppo.rollout_steps)
        return DistillSchedule(np.float32(settings.coef), np.float32(iterations))

    def schedule(self, settings: DistillSchedule, iteration: jax.Array) -> AuxSchedule:
        if self.only:
            return AuxSchedule(settings.coef, trains_actor_alone=True)
        progress = jnp.minimum(iteration / settings.decay_iterations, 1.0)
        return AuxSchedule(settings.coef * hyperparams.decay(self.decay, progress))
