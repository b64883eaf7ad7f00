"""This module holds the seam at which a feature with a state of its own enters an iteration."""

import abc
from collections.abc import Mapping
from typing import Any

import jax

from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import PolicyStep, Rollout, Trajectory
from ppo_jax.policy.distributions import Noise


class IterationHook(abc.ABC):
    """An IterationHook is a feature that PPO calls at fixed points of each iteration.

    Its methods are pure, and are listed in the order in which they run. `extra` is the hook's own state: any
    pytree, which PPO keeps in `TrainState.extras[name]`, and so in checkpoints. The four methods from
    `begin_rollout` to `end_rollout` run only with JAX envs.

    Attributes:
        name: Its key in `TrainState.extras`.
        metric_names: The keys of the metrics that `end_iteration` returns, for the logs.
    """

    name: str
    metric_names: tuple[str, ...] = ()

    @abc.abstractmethod
    def init(self, state: TrainState) -> Any:
        """Returns `extra` at the start of a run, for the envs of all devices."""

    @abc.abstractmethod
    def env_axes(self) -> Any:
        """Returns, for each part of `extra`, the axis that follows the envs, or `REPLICATED`."""

    def env_params(self, extra: Any | None) -> Mapping[str, Any]:
        """Returns params to add to the env's. `extra` is None at the first reset, which precedes `init`."""
        return {}

    def begin_rollout(self, extra: Any, state: TrainState, steps: int) -> tuple[Any, Any]:
        """Returns `extra`, and arrays `[steps, ...]` of which `after_step` gets a row each step."""
        return extra, None

    def override_actions(
        self,
        extra: Any,
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        policy_steps: dict[str, PolicyStep],
    ) -> dict[str, PolicyStep]:
        """Returns what each behavior does at this step, given what its policy would do."""
        return policy_steps

    def after_step(
        self, extra: Any, step: dict[str, Trajectory], step_input: Any
    ) -> tuple[Any, dict[str, Trajectory], Any]:
        """Returns `extra`, the step as the learners are to see it, and any arrays for `end_rollout`."""
        return extra, step, None

    def end_rollout(self, extra: Any, step_outputs: Any) -> Any:
        """Returns `extra`, given the arrays from `after_step`, stacked as `[steps, ...]`."""
        return extra

    def end_iteration(
        self, extra: Any, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[Any, dict[str, jax.Array]]:
        """Returns `extra` and the hook's metrics. `state` is from before the rollouts were learned from."""
        return extra, {}
