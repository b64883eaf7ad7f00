"""This module holds `Actor`, the interface of whatever chooses actions, and its usual implementations."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_jax import spaces
from ppo_jax.export.runtime import OnnxPolicy, outputs_for_envs
from ppo_jax.spaces import AGENT, BehaviorSpec

Arrays = dict[str, np.ndarray]
ActionFunction = Callable[[Any, np.ndarray | None], Any]  # from one agent's observation and mask


class Actor(Protocol):
    """An Actor chooses actions for a batch of one behavior's agents, and keeps any memory of theirs."""

    def act(self, obs: Mapping[str, Any], mask: Any, first: np.ndarray, sample: bool) -> Arrays:
        """Returns the leaves of the actions to take, `[agents, ...]`, and any other outputs of a model.

        Args:
            obs: The leaves of the observations, `[agents, ...]`.
            mask: Bool `[agents, choices]`, or None.
            first: Bool `[agents]`: whose memory is cleared before this step.
            sample: Draw the actions as in training, in place of the most likely ones.
        """


class Players(NamedTuple):
    """Players says who plays an env.

    Attributes:
        actors: One for each behavior.
        focus: The behavior that is scored, recorded or shown.
        opponent: If given, it plays one side of the focus's agents. See `episode_rules.opponent_agents`.
    """

    actors: Mapping[str, Actor]
    focus: str = AGENT
    opponent: Actor | None = None


class OnnxActor:
    """An OnnxActor plays an exported model."""

    def __init__(self, policy: OnnxPolicy) -> None:
        self.policy = policy
        self._action_names = list(spaces.leaves(policy.action_space, "action"))

    def act(self, obs: Mapping[str, Any], mask: Any, first: np.ndarray, sample: bool) -> Arrays:
        self.policy.reset(None if first.all() else first)  # None also lets the batch change its size
        nested_obs = spaces.unflatten(self.policy.observation_space, obs, "obs")
        outputs = outputs_for_envs(self.policy, nested_obs, mask)
        if sample:
            outputs |= {name: outputs[f"sampled_{name}"] for name in self._action_names}
        return outputs


class FunctionActor:
    """A FunctionActor calls a function for each agent, with an observation as its space would sample it."""

    def __init__(self, spec: BehaviorSpec, choose_action: ActionFunction) -> None:
        self._spec, self._choose_action = spec, choose_action
        self._obs_leaves = spaces.leaves(spec.observation_space, "obs")

    def act(self, obs: Mapping[str, Any], mask: Any, first: np.ndarray, sample: bool) -> Arrays:
        obs = {name: np.array(obs[name], leaf.dtype) for name, leaf in self._obs_leaves.items()}
        actions = []
        for agent in range(len(first)):
            agent_leaves = {name: leaf[agent] for name, leaf in obs.items()}
            agent_obs = spaces.unflatten(self._spec.observation_space, agent_leaves, "obs")
            action = self._choose_action(agent_obs, None if mask is None else np.array(mask[agent]))
            actions.append(spaces.flatten(self._spec.action_space, action, "action"))
        return {name: np.stack([action[name] for action in actions]) for name in actions[0]}


def random_actor(spec: BehaviorSpec, seed: int) -> FunctionActor:
    """Returns an actor for which each allowed action is equally likely."""
    leaves, random = copy.deepcopy(spaces.leaves(spec.action_space, "action")), np.random.default_rng(seed)
    for i, leaf in enumerate(leaves.values()):
        leaf.seed(seed + i)

    def choose_action(obs: Any, mask: np.ndarray | None) -> Any:
        return spaces.unflatten(spec.action_space, spaces.random_action(leaves, mask, random), "action")

    return FunctionActor(spec, choose_action)
