"""Keeps the steps at which an env had a fault from being learned, and notes the first fault of JAX envs.

A rollout marks such a step with a reward that is not finite, so that it has no more to store at every step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.metrics import FAULT_PREFIX, Metrics
from ppo_jax.algo.state import TrainState
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.envs.batch import EnvParams
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy
from ppo_jax.utils.collectives import Collectives

NEVER = 2**31 - 1


class FirstFault(NamedTuple):
    """Where a fault was, and what its env was given in that rollout, from which it can be replayed."""

    iteration: jax.Array  # NEVER if there was none
    step: jax.Array  # of the rollout
    env: jax.Array
    mark: jax.Array  # the reward that stands for its cause: see `envs.batch.FAULT_MARKS`
    key: jax.Array  # as data, for `EnvBatch.sample_randomness`
    lesson: jax.Array
    state: list[jax.Array]  # the leaves of its `EnvState` as the rollout began, with keys as data
    actions: dict[str, Action]  # by behavior, `[steps, agents of one env, ...]`


def without_void_steps(rollout: Rollout) -> Rollout:
    """Returns a rollout with `faulted` set, and with the agents absent from those steps."""
    trajectory = rollout.trajectory
    is_sound, active = jnp.isfinite(trajectory.reward), trajectory.observation.active
    observation = trajectory.observation._replace(active=is_sound if active is None else active & is_sound)
    reward = jnp.where(is_sound, trajectory.reward, 0.0)
    return rollout._replace(
        trajectory=trajectory._replace(observation=observation, reward=reward, faulted=~is_sound)
    )


def count(rollouts: Mapping[str, Rollout], envs: int, collectives: Collectives) -> jax.Array:
    """Returns how many episodes a rollout of `envs` envs ended with a fault, and how many without one."""
    played = next(iter(rollouts.values())).trajectory
    faulted = ~jnp.isfinite(played.reward).reshape(len(played.reward) * envs, -1).all(1)
    ended = (played.ended if played.env_done is None else played.env_done).reshape(len(faulted), -1)[:, 0]
    return collectives.psum(jnp.stack([faulted, ended & ~faulted]).sum(1))


def first(
    before: TrainState,
    keys: jax.Array,
    params: EnvParams,
    rollouts: Mapping[str, Rollout],
    collectives: Collectives,
) -> FirstFault:
    """Returns the first fault of a rollout on this device.

    Args:
        before, keys, params: What the rollout began with. Each env has a key.
    """
    played = next(iter(rollouts.values())).trajectory
    steps, envs = len(played.reward), len(keys)
    rewards = played.reward.reshape(steps * envs, -1)
    faulted = ~jnp.isfinite(rewards).all(1)
    step, index = jnp.divmod(row := faulted.argmax(), envs)

    def of_env(x: jax.Array) -> jax.Array:
        return x.reshape(steps, envs, x.shape[1] // envs, *x.shape[2:])[:, index]

    return FirstFault(
        iteration=jnp.where(faulted[row], before.iteration, NEVER),
        step=step,
        env=collectives.offset(envs) + index,
        mark=rewards[row].sum(),
        key=jax.random.key_data(keys)[index],
        lesson=jnp.int32(params.get(LESSON, 0)),
        state=[_as_data(leaf)[index] for leaf in jax.tree.leaves(before.env)],
        actions={name: jax.tree.map(of_env, rollout.trajectory.action) for name, rollout in rollouts.items()},
    )


def no_fault(policies: Mapping[str, Policy], state: TrainState, steps: int) -> FirstFault:
    actions = {}
    for name, policy in policies.items():
        rows = steps, len(state.agents[name].memory) // len(state.env.steps)
        discrete = jnp.zeros((*rows, len(policy.actions.branches)), jnp.int32)
        actions[name] = Action(discrete, jnp.zeros((*rows, policy.actions.size)))
    zero, leaves = jnp.int32(0), [_as_data(leaf)[0] for leaf in jax.tree.leaves(state.env)]
    return FirstFault(
        jnp.int32(NEVER), zero, zero, jnp.float32(0), _as_data(state.key), zero, leaves, actions
    )


def as_metrics(fault: FirstFault, policies: Mapping[str, Policy], collectives: Collectives) -> Metrics:
    """Returns a fault of the earliest iteration on any device, as the arrays that `envs.replay` reads."""
    if collectives.count > 1:
        gathered: FirstFault = collectives.all_gather(fault)
        fault = jax.tree.map(lambda x: x[gathered.iteration.argmin()], gathered)
    arrays = {name: x for name, x in fault._asdict().items() if name not in ("state", "actions")}
    arrays |= {f"state.{index}": leaf for index, leaf in enumerate(fault.state)}
    for name, action in fault.actions.items():
        arrays |= {f"{name}.{path}": x for path, x in jax.vmap(policies[name].actions.to_env)(action).items()}
    return {FAULT_PREFIX + name: array for name, array in arrays.items()}


def _as_data(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
