"""The seam at which a feature with a state of its own enters an iteration."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.policy.distributions import Noise


class IterationHook(abc.ABC):
    """A feature that PPO calls at fixed points of each iteration.

    Its methods are pure, and are listed in the order in which they run. `hook_state` is any pytree,
    which PPO keeps in `TrainState.hook_states[name]`, and so in checkpoints. A host env steps outside
    the compiled program, where only self-play can override actions, and a game has no common steps for
    `after_step`. `build_training` refuses a hook that would be skipped.

    Attributes:
        name: Its key in `TrainState.hook_states`.
        metric_names: The keys of the metrics that `end_iteration` returns, for the logs.
    """

    name: str
    metric_names: tuple[str, ...] = ()

    @abc.abstractmethod
    def init(self, state: TrainState) -> Any:
        """Returns `hook_state` at the start of a run, for the envs of all devices."""

    @abc.abstractmethod
    def env_axes(self) -> Any:
        """Returns, for each part of `hook_state`, the axis that follows the envs, or `REPLICATED`."""

    def env_params(self, hook_state: Any | None) -> Mapping[str, Any]:
        """Returns params to add to the env's. `hook_state` is None at the first reset, before `init`."""
        return {}

    def begin_rollout(self, hook_state: Any, state: TrainState, steps: int) -> tuple[Any, Any]:
        """Returns `hook_state`, and arrays `[steps, ...]` of which `after_step` gets a row each step."""
        return hook_state, None

    def for_rollout(self, hook_state: Any) -> "IterationHook":
        """Returns the hook whose `override_actions` a rollout calls. It may hold what all steps share."""
        return self

    def override_actions(
        self,
        hook_state: Any,
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        sampled: dict[str, Sampled],
    ) -> dict[str, Sampled]:
        """Returns what each behavior does at this step, given what its policy would do."""
        return sampled

    def after_step(
        self, hook_state: Any, step: dict[str, Trajectory], step_input: Any
    ) -> tuple[Any, dict[str, Trajectory], Any]:
        """Returns `hook_state`, the step as the learners are to see it, and any arrays for `end_rollout`."""
        return hook_state, step, None

    def end_rollout(self, hook_state: Any, step_outputs: Any) -> Any:
        """Returns `hook_state`, given the arrays from `after_step`, stacked as `[steps, ...]`."""
        return hook_state

    def shape_rewards(
        self, hook_state: Any, state: TrainState, rollouts: dict[str, Rollout], traced: TracedInputs
    ) -> tuple[Any, dict[str, Rollout]]:
        """Returns `hook_state`, and the rollouts with the rewards to learn from. The logs keep the env's."""
        return hook_state, rollouts

    def end_iteration(
        self, hook_state: Any, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[Any, dict[str, jax.Array]]:
        """Returns `hook_state` and the hook's metrics. `state` is from before the update."""
        return hook_state, {}


def after_step(
    hooks: Sequence[IterationHook],
    states: Mapping[str, Any],
    step: dict[str, Trajectory],
    inputs: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Trajectory], dict[str, Any]]:
    """Calls each hook's `after_step` in turn. States, inputs and outputs are by the hook's name."""
    states, outputs = dict(states), {}
    for hook in hooks:
        states[hook.name], step, outputs[hook.name] = hook.after_step(
            states[hook.name], step, inputs[hook.name]
        )
    return states, step, outputs


def end_rollout(
    hooks: Sequence[IterationHook], states: Mapping[str, Any], outputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Calls each hook's `end_rollout`, and returns their states."""
    return {hook.name: hook.end_rollout(states[hook.name], outputs[hook.name]) for hook in hooks}
