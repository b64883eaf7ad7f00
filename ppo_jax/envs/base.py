"""What an environment is."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TimeStep:
    """What one env reports after a reset or a step.

    Attributes:
        obs: A value of the observation space.
        reward: A scalar.
        terminated: The episode reached an end of its own, after which nothing more is earned.
        truncated: The episode was cut short, and could have gone on. The library sets this at
            `max_episode_steps`, so most envs never do.
        action_mask: Which choices the next action may take: bools, with the branches end to end.
            If `step` gives one, `reset` must too.
        metrics: Named scalars. Each is summed over an episode, and the mean over episodes is logged
            as `env/<name>`. Those of `reset` are ignored.
        active: In a `MultiAgentEnv`, which agents are in play for the next step.
    """

    obs: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    action_mask: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    active: Any = None


class Env(abc.ABC):
    """One unbatched environment, as pure JAX functions.

    The library adds batching, the time limit and auto-reset. `state` is any pytree of arrays, with
    the same shapes and dtypes from `reset` and `step`.

    Attributes:
        max_episode_steps: Episodes are truncated after this many steps; None for no limit.
        dt: Seconds per step, if that has a meaning. Exported models record it.
        default_params: Numbers that `reset` and `step` receive as traced `params`, so that the
            setting `env.params` changes them without a recompile.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    dt: float | None = None
    default_params: Mapping[str, Any] = {}

    _constructed_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A run started from Python records these, so that other commands can build the same env.
        env = super().__new__(cls)
        object.__setattr__(env, "_constructed_with", (args, kwargs))
        return env

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """Starts an episode, and returns its state and a `TimeStep` with the first observation."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """Applies an action, which always lies within the action space."""

    def render(self, state: Any, params: Mapping[str, Any]) -> np.ndarray | None:
        """A `[height, width, 3]` uint8 picture of a state. Runs on the host, on numpy arrays."""
        return None


@dataclasses.dataclass(frozen=True)
class Behavior:
    """Agents that share one policy. The spaces are one agent's, and `num_agents` is the most in an env."""

    observation_space: Space
    action_space: Space
    num_agents: int = 1


class MultiAgentEnv(Env):
    """An `Env` with `behaviors` in place of the two spaces.

    Actions and time steps are dicts by behavior, and each array in them leads with that behavior's agents.
    A scalar reward or flag stands for all of them. An agent leaves when it is terminated, truncated or no
    longer `active`, and joins when it is `active` again. The env resets when none is left.
    """

    behaviors: Mapping[str, Behavior]

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[Any, Mapping[str, TimeStep]]:
        """Starts an episode."""

    @abc.abstractmethod
    def step(
        self, key: jax.Array, state: Any, action: Any, params: Mapping[str, Any]
    ) -> tuple[Any, Mapping[str, TimeStep]]:
        """Applies the actions. Those of absent agents lie within their space, and mean nothing."""
