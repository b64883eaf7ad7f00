"""The arrays that a rollout records, and the two functions that make each step of it."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.state import AgentState
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.policy import Policy

Tree = TypeVar("Tree")


class PolicyStep(NamedTuple):
    """The policy's output for one step of a behavior's agents, `[agents, ...]`."""

    action: Action  # as it was sampled
    log_prob: jax.Array
    memory: jax.Array  # after this step
    env_action: dict[str, jax.Array]  # the action's leaves, scaled and clipped to the env's space


class EpisodeTotals(NamedTuple):
    """The figures of each episode, at its last step. They are 0 at all other steps."""

    returns: jax.Array
    lengths: jax.Array
    began_in_lesson: jax.Array  # bool: in the curriculum's present one


class Trajectory(NamedTuple):
    """A behavior's transitions, `[steps, agents, ...]`, or one step of them."""

    observation: Observation
    memory: jax.Array  # before the step
    action: Action
    log_prob: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    metrics: dict[str, jax.Array]
    env_done: jax.Array | None  # see `Transition`
    # For a batched env, where a column holds pieces of several agents' episodes, each of them truncated.
    episodes: EpisodeTotals | None = None

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


class TruncationObs(NamedTuple):
    """The last observations of truncated episodes, `[spans, agents, ...]`.

    The critic bootstraps from them. The rollout is cut into equal spans so short that no agent is truncated
    twice in one. Under a plain time limit that is mostly a single span, which spares a second copy of all
    observations and a second pass of the critic.
    """

    obs: dict[str, jax.Array]
    memory: jax.Array


class Rollout(NamedTuple):
    """All the experience that one behavior learns from in an iteration."""

    trajectory: Trajectory
    truncation_obs: TruncationObs
    # The discounted return up to each step, for the reward normalizer. `PPO.learn` sets it, and a hook that
    # changes the rewards replaces it.
    running_returns: jax.Array | None = None


def act(
    policy: Policy, backend: Backend, acting_weights: Any, agents: AgentState, noise: Noise
) -> PolicyStep:
    """Samples each agent's action, with the weights that `Backend.acting_weights` has prepared."""
    action, log_prob, memory = backend.act(acting_weights, agents.observation, agents.memory, noise)
    return PolicyStep(action, log_prob, memory, policy.actions.to_env(action))


def store_transition(
    agents: AgentState, policy_step: PolicyStep, transition: Transition
) -> tuple[AgentState, Trajectory]:
    """Returns the agents after a step, and that step of the trajectory. An episode's end clears memory."""
    clears_memory = transition.terminated | transition.truncated
    if transition.acted is not None:
        clears_memory |= ~transition.acted  # so that an agent that joins starts with none
    step = Trajectory(
        agents.observation,
        agents.memory,
        policy_step.action,
        policy_step.log_prob,
        transition.reward,
        transition.terminated,
        transition.truncated,
        transition.metrics,
        transition.env_done,
    )
    memory = jnp.where(clears_memory[:, None], 0.0, policy_step.memory)
    return agents._replace(observation=transition.next, memory=memory), step


def where_rows(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Selects between two pytrees along the first axis of their arrays."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), if_true, if_false)
