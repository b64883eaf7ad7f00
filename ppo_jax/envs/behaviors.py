"""Converts between a batch of envs and a batch of agents for each behavior.

It works on numpy arrays and on jax arrays, so JAX envs and host envs share it.
"""

from __future__ import annotations  # worker processes import this, and must not wait for jax

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import TO_MOVE, MultiAgentSpec, Roster
from ppo_jax.spaces import AGENT, BehaviorSpec

if TYPE_CHECKING:
    import jax

Leaves = dict[str, "jax.Array"]  # the arrays of a nested space by dotted path, such as `obs.arm.0`


class Observation(NamedTuple):
    """What a behavior's agents see before they act."""

    obs: Leaves  # [agents, ...]
    mask: jax.Array | None  # bool [agents, sum of branches]
    active: jax.Array | None = None  # bool [agents]; None for a single-agent env, whose agent always is
    waits: jax.Array | None = None  # bool [agents], if they take turns: active, and not to move
    group: jax.Array | None = None  # int32 [agents], if the env gives groups; 0 is none


class Transition(NamedTuple):
    """The outcome of one step for a behavior's agents. All arrays are `[agents, ...]`."""

    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array  # never true together with terminated
    metrics: dict[str, jax.Array]
    final_obs: Leaves  # the observation after the step, before any auto-reset
    next: Observation  # the observation to act on next, after any auto-reset
    # These two are None for a single-agent env, whose agent always acts and whose episode is the env's.
    acted: jax.Array | None = None  # the agent was active in this step
    env_done: jax.Array | None = None  # the episode of the agent's env ended
    group_reward: jax.Array | None = None  # the part of `reward` that an absent member gets too


class BehaviorSplitter:
    """Splits the joint agent's arrays by behavior, and joins the behaviors' actions.

    Joint arrays are `[envs, agents of one env, ...]`, and a behavior's are `[agents, ...]`. Its agents are
    ordered by env, so that sharding them over devices matches the sharding of the envs. A single-agent env
    has one behavior, `AGENT`, whose arrays pass through unchanged.

    Args:
        spec, metric_names: Those of a single-agent env. They are ignored if `agent_spec` is given.
        declared_metrics: The setting `env.metrics`.

    Attributes:
        rosters, specs: Those of each behavior.
        metric_names: For each behavior, the names of its transitions' metrics, each with its reduction.
        agents: Each behavior's number of agents in one env.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        metric_names: Sequence[str] = (),
        agent_spec: MultiAgentSpec | None = None,
        declared_metrics: Reductions | None = None,
    ) -> None:
        self.agent_spec = agent_spec
        self.rosters = rosters = agent_spec or {AGENT: Roster(spec, 1, tuple(metric_names))}
        self.specs = {name: roster.spec for name, roster in rosters.items()}
        self.agents = {name: roster.size for name, roster in rosters.items()}
        self._paths = {name: list(roster.leaves()) for name, roster in rosters.items()}
        self.metric_names = {
            name: {key: (declared_metrics or {}).get(key, "sum") for key in roster.metrics}
            for name, roster in rosters.items()
        }

    def observations(self, joint: Observation) -> dict[str, Observation]:
        """Returns each behavior's part of a joint observation."""
        if not self.agent_spec:
            return {AGENT: joint}
        return {
            name: Observation(
                obs=self._agent_obs(joint.obs, name),
                mask=_agent_rows(joint.obs, name, "mask") > 0 if roster.spec.masked else None,
                active=_agent_rows(joint.obs, name, "active") > 0,
                waits=_waiting(joint.obs, name) if roster.takes_turns else None,
                group=_agent_rows(joint.obs, name, "group") if roster.has_groups else None,
            )
            for name, roster in self.rosters.items()
        }

    def transitions(self, joint: Transition) -> dict[str, Transition]:
        """Returns each behavior's part of a joint transition."""
        if not self.agent_spec:
            return {AGENT: joint}
        # The agents' rewards and flags travel in the joint observation, as it was before any auto-reset.
        transitions, final_obs = {}, joint.final_obs
        for name, next_observation in self.observations(joint.next).items():
            acted, terminated, truncated = (
                _agent_rows(final_obs, name, flag) > 0 for flag in ("acted", "terminated", "truncated")
            )
            num_agents, has_groups = self.agents[name], self.rosters[name].has_groups
            transitions[name] = Transition(
                reward=_agent_rows(final_obs, name, "reward"),
                terminated=terminated,
                # The env's time limit truncates the episode of every agent that was still active.
                truncated=truncated | (joint.truncated.repeat(num_agents) & acted & ~terminated),
                metrics={
                    key: _agent_rows(final_obs, name, f"metrics.{key}") for key in self.metric_names[name]
                },
                final_obs=self._agent_obs(final_obs, name),
                next=next_observation,
                acted=acted,
                env_done=(joint.terminated | joint.truncated).repeat(num_agents),
                group_reward=_agent_rows(final_obs, name, "group_reward") if has_groups else None,
            )
        return transitions

    def actions(self, by_behavior: Mapping[str, Leaves]) -> Leaves:
        """Returns the joint action that holds the actions of all behaviors."""
        if not self.agent_spec:
            return by_behavior[AGENT]
        return {
            f"action.{name}{path.removeprefix('action')}": x.reshape(-1, self.agents[name], *x.shape[1:])
            for name, leaves in by_behavior.items()
            for path, x in leaves.items()
        }

    def _agent_obs(self, joint_obs: Leaves, behavior: str) -> Leaves:
        return {path: _agent_rows(joint_obs, behavior, path) for path in self._paths[behavior]}


def _waiting(joint_obs: Leaves, behavior: str) -> Any:
    active, to_move = joint_obs[f"obs.{behavior}.active"], joint_obs[f"obs.{behavior}.{TO_MOVE}"]
    return ((active > 0) & (to_move != np.arange(active.shape[1], dtype=np.float32))).ravel()


def _agent_rows(joint_obs: Leaves, behavior: str, key: str) -> Any:
    """Returns one entry of a joint observation, with its env and agent axes merged."""
    x = joint_obs[f"obs.{behavior}.{key}"]
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
