"""The arrays that a rollout records, and the function that stores each step of it."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.state import AgentState
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.episode_rules import clears_memory
from ppo_jax.policy.distributions import Action

Tree = TypeVar("Tree")


class Score(NamedTuple):
    """The rewards and endings `[steps, agents]` of an env that is scored otherwise than it is learned."""

    reward: jax.Array
    done: jax.Array


class EpisodeSums(NamedTuple):
    """The episodes that a game's rollout ended. The host adds them up, as its columns hold only pieces."""

    ended: jax.Array  # as in `EpisodeState`
    # By a curriculum's measure, `[2]`: those that belong to its count, and the sum.
    counted: dict[str, jax.Array]
    awaited: jax.Array  # the episodes of that count that are still running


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
    faulted: jax.Array | None = None  # the step is void, and ends its episode; `PPO.learn` sets it
    group_reward: jax.Array | None = None  # see `Transition`

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated

    @property
    def active(self) -> jax.Array:
        """The steps that count: the agent was present, and its env had no fault."""
        assert self.observation.active is not None, "PPO.learn sets it"
        return self.observation.active


class TruncationObs(NamedTuple):
    """The last observations of truncated episodes, `[spans, agents, ...]`.

    The critic bootstraps from them. The rollout is cut into equal spans so short that no agent is truncated
    twice in one. Under a plain time limit that is mostly a single span, which spares a second copy of all
    observations and a second pass of the critic.
    """

    obs: dict[str, jax.Array]
    memory: jax.Array


class Members(NamedTuple):
    """Agents as the group critic sees them, `[steps, scenes, members, ...]`. A group is within one scene.

    In lockstep a scene is an env, and its members are adjacent columns of the rollout. In a game each column
    has a scene of its own, in which its agent comes first.
    """

    obs: dict[str, jax.Array]
    memory: jax.Array
    group: jax.Array
    present: jax.Array


class GroupSteps(NamedTuple):
    """The groups before and after each step of a rollout.

    Attributes:
        action: Of the members `before`.
        reward: The group's, `[steps, columns]`. None if the env gives no groups.
        ends: Where a column stops following its group, `[steps, columns]`.
        heirs: In a game, for a step at which its agent leaves, the step of another member from which the
            group goes on, as an index into the flattened rollout. -1 if the rollout has none.
    """

    before: Members
    after: Members
    action: Action
    reward: jax.Array | None
    ends: jax.Array
    heirs: jax.Array | None = None


class Rollout(NamedTuple):
    """All the experience that one behavior learns from in an iteration."""

    trajectory: Trajectory
    truncation_obs: TruncationObs
    # The discounted return of the `limited_rewards` up to each step, for their normalizer.
    # `PPO.learn` sets it unless a game has, and a hook that changes the rewards replaces it.
    running_returns: jax.Array | None = None
    score: Score | None = None
    episodes: EpisodeSums | None = None
    groups: GroupSteps | None = None  # a game's, for its group critic
    played: Trajectory | None = None  # the env's own steps, where `trajectory` has turns made into decisions

    def as_scored(self) -> Trajectory:
        """Returns the trajectory with the rewards and the endings that the logs count."""
        if not self.score:
            return self.played or self.trajectory
        (reward, done), observation = self.score, self.trajectory.observation
        active = self.trajectory.active | (reward != 0)
        return self.trajectory._replace(
            observation=observation._replace(active=active), reward=reward, terminated=done, truncated=done
        )


def store_transition(
    agents: AgentState, sampled: Sampled, transition: Transition
) -> tuple[AgentState, Trajectory]:
    """Returns the agents after a step, and that step of the trajectory. An episode's end clears memory."""
    step = Trajectory(
        agents.observation,
        agents.memory,
        sampled.action,
        sampled.log_prob,
        transition.reward,
        transition.terminated,
        transition.truncated,
        transition.metrics,
        transition.env_done,
        group_reward=transition.group_reward,
    )
    memory = jnp.where(clears_memory(transition)[:, None], 0.0, sampled.memory)
    return agents._replace(observation=transition.next, memory=memory), step


def where_rows(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Selects between two pytrees along the first axis of their arrays."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(condition, x, y), if_true, if_false)
