"""Defines the API of an env that is written in JAX."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space

from ppo_jax import spaces

EnvParams = Mapping[str, Any]  # the `default_params` of an env, with the values that a run gives them


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TimeStep:
    """What one env reports after a reset or a step.

    Attributes:
        obs: A value of the observation space.
        reward: A scalar.
        terminated: The episode reached a terminal state, so no more reward can follow.
        truncated: The episode was cut short, and could have gone on. The library sets this at
            `max_episode_steps`, so most envs never do.
        action_mask: bool `[sum of branches]`, true for each choice that the next action may take. A branch
            is one discrete action, and the branches' masks are concatenated. If `step` gives a mask, `reset`
            must too.
        metrics: Named scalars. Each is summed over an episode, unless `env.metrics` says otherwise, and
            the mean over episodes is logged as `env/<name>`. Those of `reset` are ignored.
        active: In a `MultiAgentEnv`, which agents are in play in the next step.
        to_move: In a turn-based `MultiAgentEnv`, the index of the behavior's agent that moves next, or -1 if
            none of them does. The others wait, and their observations, masks and actions are ignored. If
            `step` gives it, `reset` must too.
        group: In a `MultiAgentEnv`, an int for each agent that names its group, or 0 for none. `reset` gives
            it, and `step` only to change it.
        group_reward: The group's reward at this step, given for each of its members, present or not.
    """

    obs: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    action_mask: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    active: Any = None
    to_move: Any = None
    group: Any = None
    group_reward: Any = None


class Env(abc.ABC):
    """One unbatched environment, written as pure JAX functions.

    The library adds batching, the time limit and auto-reset. `state` is any pytree of arrays, with
    the same shapes and dtypes from `reset` and `step`.

    Attributes:
        max_episode_steps: Episodes are truncated after this many steps; None for no limit.
        dt: Seconds per step, if that has a meaning. Exported models record it.
        action_names: For the viewer: a name for each choice of each discrete branch, and then for each
            continuous action. With several behaviors, such a list for each by its name.
        action_areas: For a person who plays a turn-based game in the viewer: where to click in the picture
            for each choice, as (left, top, right, bottom) from 0 to 1, or None. Listed as the names are.
        shows_secrets: Its picture or the others' moves show what a player may not know, so the viewer hides
            them from a person who plays.
        default_params: Numbers that `reset` and `step` receive as traced `params`, so that the
            setting `env.params` changes them without a recompile.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    dt: float | None = None
    action_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    action_areas: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    shows_secrets: bool = False
    default_params: Mapping[str, Any] = {}

    _constructed_with: tuple[tuple[Any, ...], dict[str, Any]]
    # A suite's adapter sets these: the default of `network.critic_only`, and whether `env.randomize` applies.
    _critic_only: tuple[str, ...] = ()
    _is_randomized: bool = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A run started from Python records these, so that other commands can build the same env.
        env = super().__new__(cls)
        object.__setattr__(env, "_constructed_with", (args, kwargs))
        return env

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, Any]:
        """Starts an episode, and returns its state and a `TimeStep` with the first observation."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> tuple[Any, Any]:
        """Applies an action, which always lies within the action space."""

    def render(self, state: Any, params: EnvParams) -> np.ndarray | None:
        """Returns a uint8 `[height, width, 3]` picture of a state. It runs on the host, on numpy arrays."""
        return None

    def _carry_over(self, last_state: Any, state: Any) -> Any:
        """Returns the state that training starts an episode in, given `reset`'s and the last episode's.

        It gets whole batches, so it only picks each array from one of the two.
        """
        return state


@dataclasses.dataclass(frozen=True)
class Behavior:
    """The agents that share one policy.

    The spaces are those of one agent. `num_agents` is the most agents that one env holds at once.
    """

    observation_space: Space
    action_space: Space
    num_agents: int = 1


class MultiAgentEnv(Env):
    """An `Env` with several agents. It has `behaviors` in place of the two spaces.

    Actions and time steps are dicts by behavior, and each array in them is `[num_agents, ...]`.
    A scalar reward or flag applies to all agents of the behavior. An agent leaves when it is terminated,
    truncated or not `active`, and joins when it is `active` again. The env resets when no agent is left.
    """

    behaviors: Mapping[str, Behavior]

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, Mapping[str, TimeStep]]:
        """Starts an episode, and returns its state and a `TimeStep` for each behavior."""

    @abc.abstractmethod
    def step(
        self, key: jax.Array, state: Any, action: Any, params: EnvParams
    ) -> tuple[Any, Mapping[str, TimeStep]]:
        """Applies the actions. Those of absent or waiting agents are valid, and should be ignored."""


def abstract_action(space: Space) -> Any:
    """Returns the shapes and dtypes of an action as `Env.step` gets it, for tracing."""
    leaves = {
        name: jax.ShapeDtypeStruct(leaf.shape, spaces.dtype_of(leaf))
        for name, leaf in spaces.leaves(space, "action").items()
    }
    return spaces.unflatten(space, leaves, "action")
