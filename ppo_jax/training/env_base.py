"""This module describes the env of a run in the same terms for every kind of env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.schema import Config
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.metrics import PREFIX, SUCCESS
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.run.callbacks import CALLBACK_PREFIX
from ppo_jax.training.rows import scored_behaviors


@dataclass(frozen=True)
class TrainingEnv:
    """A TrainingEnv is what the trainer knows of an env, whatever its kind.

    Attributes:
        state_bytes: The device memory that one env takes.
        step_operations: The traced operations in a step; 0 for a host env.
        params: The traced params that the env's functions get; none for a host env.
        metadata: What runs and models record of the env beside its id, as strict JSON.
    """

    splitter: BehaviorSplitter
    max_episode_steps: int | None
    state_bytes: int
    step_operations: int
    params: Mapping[str, Any]
    metadata: dict[str, Any]

    def for_run(self, config: Config) -> "TrainingEnv":
        """Returns the env for another run of the same program, whose `env.params` may differ."""
        return self

    def traits(self, config: Config) -> EnvTraits:
        """Returns what the defaults of a run in this env depend on."""
        layouts = [ActionLayout(spec.action_space) for spec in self.splitter.specs.values()]
        is_continuous = not any(layout.branches for layout in layouts)
        size = max(layout.size for layout in layouts) if is_continuous else 0
        return EnvTraits(self.splitter.on_host, size, self.max_episode_steps)

    @property
    def has_teams(self) -> bool:
        """Returns whether the env says which side each agent is on."""
        return False

    def close(self) -> None:
        """Ends the env, if it is one that runs from the moment that it is opened."""


def check_eval_metric(config: Config, splitter: BehaviorSplitter) -> None:
    """Raises UsageError if `eval.metric` cannot be a key of the evaluations. Some show only as they run."""
    metric = config.eval.metric
    if metric.startswith(CALLBACK_PREFIX) or (splitter.on_host and metric.startswith(PREFIX)):
        return
    behaviors = scored_behaviors(config, splitter.agents)
    if not behaviors or not set(behaviors) <= set(splitter.agents):  # which resolving the config refuses
        return
    names = [name for behavior in behaviors for name in splitter.metric_names[behavior]]
    names += [SUCCESS, *config.env.metrics] if splitter.on_host else []
    keys = ["episode_return", "episode_return_std", "episode_length", *(PREFIX + name for name in names)]
    if metric not in keys:
        raise UsageError(f"eval.metric={metric} is not measured in an evaluation. {suggest(metric, keys)}")
