"""Gives each member of a group a better advantage than its own critic can, and learns how.

It corrects that critic, and does not replace it: the model's `value` still needs only its agent's own
observation, and a group critic that has learned nothing changes nothing. It adds three things.

- The value also depends on the other members, and on the env's state.
- The baseline also depends on the other members' actions, as in MA-POCA. So what they did counts neither for
  nor against this one.
- A member that leaves is paid the return of its group from there on.

The first two count only as far as they have made the advantages of new rollouts less noisy.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo import epochs
from ppo_jax.algo.advantages import gae
from ppo_jax.algo.groups import lockstep
from ppo_jax.algo.groups.network import Estimates, GroupNetwork, first_members
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.algo.state import AgentState, GroupCriticState
from ppo_jax.algo.trajectory import Members, Rollout
from ppo_jax.config.batch_shape import divisors
from ppo_jax.config.schema import PPOConfig
from ppo_jax.envs.multi_agent import STATE
from ppo_jax.policy import normalizer
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Params, Policy, Weights
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

EPOCHS = 3  # its own, whatever the policy's
_REMEMBERED = 0.9  # of a correction's record, at each iteration


class GroupBatch(NamedTuple):
    """What the group critic learns from. Arrays lead with `[steps, columns]`, or `[steps, scenes]`."""

    members: Members
    action: Action
    target: jax.Array  # the return, which the own critic explains in part
    active: jax.Array
    group_target: jax.Array
    is_member: jax.Array  # of a group that has rewards, present or not


@dataclass(frozen=True)
class GroupCritic:
    """One behavior's group critic. Its methods are pure.

    Attributes:
        default_groups: The groups of the agents of one scene, where the env gives none.
        state_size: As in `Roster`.
    """

    policy: Policy
    config: PPOConfig
    default_groups: tuple[int, ...]
    state_size: int = 0
    collectives: Collectives = SINGLE_DEVICE

    def init(self, key: jax.Array) -> GroupCriticState:
        one, actions = jnp.ones((1, 1), jnp.int32), self.policy.actions
        params: Any = GroupNetwork(self.policy).init(
            key,
            self.policy.blank_features(1),
            jnp.zeros((1, 1, self.policy.network.memory_size)),
            jnp.zeros((1, self.state_size)),
            jnp.zeros((1, 1, actions.head_size)),
            one,
            one > 0,
        )
        moments = normalizer.empty_moments((self.state_size,))
        return GroupCriticState(params, epochs.ADAM.init(params), moments, record=jnp.zeros((2, 2)))

    def annotate(
        self,
        state: GroupCriticState,
        batch: TrainBatch,
        weights: Weights,
        rollout: Rollout,
        agents: AgentState,
        hp: Hyperparams,
    ) -> tuple[GroupCriticState, TrainBatch, GroupBatch]:
        """Corrects the advantages and the targets that the own critic gave. GAE is linear, so it can add."""
        trajectory = rollout.trajectory
        steps = rollout.groups or lockstep.group_steps(rollout, agents, self.default_groups)
        state = self._with_state_moments(state, steps.before)
        columns = trajectory.reward.shape[1]

        def judged(members: Members) -> Estimates:
            def of_steps(some: tuple[Members, Action]) -> Estimates:
                return self._estimates(state, state.params, weights, *some, columns)

            count = self._minibatches(len(trajectory.reward))  # so that few hidden layers are stored at once
            pieces = jax.tree.map(
                lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), (members, steps.action)
            )
            return jax.tree.map(lambda x: x.reshape(-1, columns), jax.lax.map(of_steps, pieces))

        advantages = functools.partial(
            gae,
            gamma=hp.gamma,
            gae_lambda=hp.gae_lambda,
            faulted=trajectory.faulted,
            horizon=self.config.time_horizon,
        )
        now, then = judged(steps.before), judged(steps.after)
        legacy = group_target = zeros = jnp.zeros_like(now.value)
        is_member = jnp.zeros_like(batch.active)
        if steps.reward is not None:
            assert trajectory.faulted is not None
            is_member = (_of_columns(steps.before.group, columns) != 0) & ~trajectory.faulted
            reward = jnp.where(is_member, steps.reward, 0.0) / normalizer.reward_scale(weights.return_moments)
            is_over = steps.ends & ~_of_columns(_anyone_present(steps.after), columns) | ~is_member
            group_advantage = advantages(reward, now.group_value, then.group_value, is_over, steps.ends)
            group_target = group_advantage + now.group_value
            later = group_target - reward
            if steps.heirs is not None:  # the trace goes on in another column
                surprise = group_target.ravel()[steps.heirs] - then.group_value
                later += jnp.where(steps.heirs >= 0, hp.gamma * hp.gae_lambda * surprise, 0.0)
            legacy = jnp.where(trajectory.terminated & is_member, later, 0.0)
        own = batch.advantage + advantages(legacy, zeros, zeros, trajectory.terminated, trajectory.truncated)
        of_value = advantages(zeros, now.value, then.value, trajectory.terminated, trajectory.truncated)
        value_record, value_trust = self._trust(state.record[0], own, of_value, batch.active)
        advantage = own + value_trust * of_value
        baseline_record, baseline_trust = self._trust(state.record[1], advantage, -now.baseline, batch.active)
        target = batch.target - batch.advantage + advantage + value_trust * now.value
        batch = batch._replace(advantage=advantage - baseline_trust * now.baseline, target=target)
        lesson = GroupBatch(steps.before, steps.action, target, batch.active, group_target, is_member)
        return state._replace(record=jnp.stack([value_record, baseline_record])), batch, lesson

    def _trust(
        self, record: jax.Array, advantage: jax.Array, correction: jax.Array, active: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the share of a correction that leaves the advantages the least variance, and its record.

        It is judged on rollouts that it has not learned from, so one that only adds noise gets none.

        Args:
            record: Recent sums of what it has taken from the advantages, and of its own variance.
        """
        centred = correction - self.collectives.average(correction, active)
        moments = [self.collectives.average(x * centred, active) for x in (-advantage, centred)]
        record = _REMEMBERED * record + jnp.stack(moments)
        return record, jnp.clip(record[0] / jnp.maximum(record[1], 1e-12), 0.0, 1.0)

    def update(
        self,
        key: jax.Array,
        state: GroupCriticState,
        batch: GroupBatch,
        weights: Weights,
        own_value: jax.Array,
        hp: Hyperparams,
    ) -> tuple[GroupCriticState, jax.Array]:
        """Fits what the own critic has left unexplained, and returns the mean loss too.

        Args:
            own_value: After that critic's update. Or else both would move by the same error.
        """
        steps, columns = own_value.shape
        batch = batch._replace(target=batch.target - own_value)

        def loss(params: Params, some: GroupBatch) -> jax.Array:
            value, baseline, group_value = self._estimates(
                state, params, weights, some.members, some.action, columns
            )
            left = jax.lax.stop_gradient(some.target - value)
            errors = jnp.where(some.active, jnp.square(value - some.target) + jnp.square(baseline - left), 0)
            return (errors + jnp.where(some.is_member, jnp.square(group_value - some.group_target), 0)).mean()

        def step(state: GroupCriticState, rows: jax.Array) -> tuple[GroupCriticState, jax.Array]:
            some = jax.tree.map(lambda x: x[rows], batch)
            value, gradient = self.collectives.pmean(jax.value_and_grad(loss)(state.params, some))
            updates, opt_state = epochs.ADAM.update(gradient, state.opt_state)
            params = jax.tree.map(lambda x, dx: x + hp.learning_rate * dx, state.params, updates)
            return state._replace(params=params, opt_state=opt_state), value

        # Whole steps of all envs make a minibatch, so that it is the same on any number of devices.
        order = jax.random.permutation(key, jnp.tile(jnp.arange(steps), (EPOCHS, 1)), 1, independent=True)
        state, losses = jax.lax.scan(step, state, order.reshape(EPOCHS * self._minibatches(steps), -1))
        return state, losses.mean()

    def _minibatches(self, steps: int) -> int:
        return max(n for n in divisors(steps) if n <= (self.config.minibatches or 1))

    def _with_state_moments(self, state: GroupCriticState, members: Members) -> GroupCriticState:
        if not self.state_size:
            return state
        rows, counted = _env_state(members).reshape(-1, self.state_size), members.present.any(-1).ravel()
        return state._replace(
            state_moments=normalizer.update(state.state_moments, rows, counted, self.collectives)
        )

    def _estimates(
        self,
        state: GroupCriticState,
        params: Params,
        weights: Weights,
        members: Members,
        action: Action,
        columns: int,
    ) -> Estimates:
        """Returns those of the agents whose steps the rollout holds, `[steps, columns]`."""
        shape, policy = members.group.shape, self.policy
        members, action = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (members, action))
        obs, memory = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (members.obs, members.memory))
        env_state = _env_state(members) if self.state_size else jnp.zeros((len(members.group), 0))
        choices = (jax.nn.one_hot(action.discrete[..., i], n) for i, n in enumerate(policy.actions.branches))
        estimates = GroupNetwork(policy).apply(
            params,
            policy.features(weights.obs_moments, obs, memory),
            members.memory[..., : policy.network.memory_size],
            normalizer.standardize(state.state_moments, env_state),
            jnp.concatenate([*choices, jnp.tanh(action.continuous)], -1),
            members.group,
            members.present,
        )
        return jax.tree.map(lambda x: _of_columns(x.reshape(shape), columns), estimates)


def _of_columns(x: jax.Array, columns: int) -> jax.Array:
    """Returns `[steps, scenes, members]` as `[steps, columns]`. See `Members`."""
    return x.reshape(len(x), columns, -1)[..., 0]


def _anyone_present(members: Members) -> jax.Array:
    first = first_members(members.group)
    return ((first[..., None] == first[..., None, :]) & members.present[..., None, :]).any(-1)


def _env_state(members: Members) -> jax.Array:
    """Returns each scene's as its first present member has it. An absent one's may be of the next episode."""
    first = members.present.argmax(-1)
    return jnp.take_along_axis(members.obs[STATE], first[..., None, None], -2)[..., 0, :]
