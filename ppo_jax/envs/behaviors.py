"""Between a batch of envs and the agents of each behavior in it. It takes numpy's arrays and jax's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ppo_jax import spaces
from ppo_jax.envs.multi_agent import MultiAgentSpec
from ppo_jax.spaces import AGENT, BehaviorSpec

Leaves = dict[str, jax.Array]


class Observation(NamedTuple):
    """What a behavior's agents see before they act."""

    obs: Leaves  # [agents, ...]
    mask: jax.Array | None  # bool [agents, sum of branches]
    active: jax.Array | None = None  # bool [agents]; None where agents are always in play


class Transition(NamedTuple):
    """What one step did to a behavior's agents. All arrays lead with the agent axis."""

    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array  # never together with terminated
    metrics: dict[str, jax.Array]
    final_obs: Leaves  # where the step led, before any reset
    next: Observation  # after any reset
    # These two are None where an env has one agent, whose episode is the env's.
    acted: jax.Array | None = None
    restarted: jax.Array | None = None  # the episode of the agent's env ended


class BehaviorSplitter:
    """A behavior's agents lie env by env, so that devices share them as they share the envs.

    Attributes:
        specs, agents, metric_names: By behavior. `agents` counts those of one env.
    """

    def __init__(
        self, spec: BehaviorSpec, metric_names: Sequence[str] = (), agent_spec: MultiAgentSpec | None = None
    ) -> None:
        self.agent_spec = agent_spec
        self.specs = {name: team.spec for name, team in agent_spec.items()} if agent_spec else {AGENT: spec}
        self.agents = {name: team.size for name, team in agent_spec.items()} if agent_spec else {AGENT: 1}
        self.metric_names = (
            {name: team.metrics for name, team in agent_spec.items()}
            if agent_spec
            else {AGENT: tuple(metric_names)}
        )

    def observations(self, joint: Observation) -> dict[str, Observation]:
        if not self.agent_spec:
            return {AGENT: joint}
        return {
            name: Observation(
                self._obs(joint.obs, name),
                _rows(joint.obs, name, "mask") > 0 if spec.masked else None,
                _rows(joint.obs, name, "active") > 0,
            )
            for name, spec in self.specs.items()
        }

    def transitions(self, joint: Transition) -> dict[str, Transition]:
        if not self.agent_spec:
            return {AGENT: joint}
        found, last = {}, joint.final_obs
        for name, observation in self.observations(joint.next).items():
            acted, terminated, truncated = (
                _rows(last, name, key) > 0 for key in ("acted", "terminated", "truncated")
            )
            found[name] = Transition(
                _rows(last, name, "reward"),
                terminated,
                truncated | (joint.truncated.repeat(self.agents[name]) & acted & ~terminated),
                {key: _rows(last, name, f"metrics.{key}") for key in self.metric_names[name]},
                self._obs(last, name),
                observation,
                acted,
                (joint.terminated | joint.truncated).repeat(self.agents[name]),
            )
        return found

    def actions(self, by_behavior: Mapping[str, Leaves]) -> Leaves:
        if not self.agent_spec:
            return by_behavior[AGENT]
        return {
            f"action.{name}{path.removeprefix('action')}": x.reshape(-1, self.agents[name], *x.shape[1:])
            for name, leaves in by_behavior.items()
            for path, x in leaves.items()
        }

    def _obs(self, joint: Leaves, name: str) -> Leaves:
        return {
            path: _rows(joint, name, path)
            for path in spaces.leaves(self.specs[name].observation_space, "obs")
        }


def _rows(joint: Leaves, behavior: str, key: str) -> Any:
    x = joint[f"obs.{behavior}.{key}"]
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
