"""Defines `Actor`, the interface of whatever chooses actions, and its usual implementations."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host.random import RandomActions
from ppo_jax.export.runtime import OnnxPolicy, outputs_with_memory, will_sample
from ppo_jax.spaces import AGENT, Arrays, BehaviorSpec

ActionFunction = Callable[[object, np.ndarray | None], object]  # from one agent's observation and mask


class Actor(Protocol):
    """Chooses actions for a batch of one behavior's agents. Its caller keeps their memory."""

    memory_size: int = 0

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        """Returns the leaves of the actions, any `next_memory`, and any other outputs of a model.

        Args:
            obs, mask, memory: `[agents, ...]`, as all that it returns.
            sample: Draw the actions as in training, in place of the most likely ones. With None, a model
                acts as its metadata says.
        """


class Players(NamedTuple):
    """Says who plays an env.

    Attributes:
        actors: By behavior. One that has none acts at random.
        focus: The behavior that is scored, recorded or shown.
        opponent: If given, it plays the other side of the focus's agents.
    """

    actors: Mapping[str, Actor]
    focus: str = AGENT
    opponent: Actor | None = None


class OnnxActor(Actor):
    """Plays an exported model."""

    def __init__(self, policy: OnnxPolicy) -> None:
        self.policy = policy
        (self.memory_size,) = policy.inputs.get("memory", (0,))
        self._action_names = list(spaces.leaves(policy.action_space, "action"))

    def samples(self, sample: bool | None) -> bool:
        return will_sample(self.policy, sample)

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        nested_obs = spaces.unflatten(self.policy.observation_space, obs, "obs")
        outputs = outputs_with_memory(self.policy, nested_obs, mask, memory)
        if self.samples(sample):
            outputs |= {name: outputs[f"sampled_{name}"] for name in self._action_names}
        return outputs


class FunctionActor(Actor):
    """Calls a function for each agent, with an observation as its space would sample it."""

    def __init__(self, spec: BehaviorSpec, choose_action: ActionFunction) -> None:
        self._spec, self._choose_action = spec, choose_action
        self._obs_leaves = spaces.leaves(spec.observation_space, "obs")

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        obs = {name: np.array(obs[name], leaf.dtype) for name, leaf in self._obs_leaves.items()}
        actions = []
        for agent in range(len(memory)):
            agent_leaves = {name: leaf[agent] for name, leaf in obs.items()}
            agent_obs = spaces.unflatten(self._spec.observation_space, agent_leaves, "obs")
            action = self._choose_action(agent_obs, None if mask is None else np.array(mask[agent]))
            actions.append(spaces.flatten(self._spec.action_space, action, "action"))
        return {name: np.stack([action[name] for action in actions]) for name in actions[0]}


class RandomActor(RandomActions, Actor):
    """Takes each allowed action equally often."""

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        return self.draw(len(memory), mask)
